#include "amaxis/layers/swiglu.h"

#include "amaxis/core/internal/dispatch.h"
#include "amaxis/layers/internal/arguments.h"
#include "amaxis/layers/internal/swiglu_job.h"

namespace amaxis {

void swiglu(Context& ctx, const TensorView& gate, const TensorView& up, const Output& y) {
  const Check check(ctx, "swiglu");
  const SwigluJob job{
      .gate = check_activation(check, "gate", gate),
      .up = check.input("up", up).like(gate).rows(),
      .y = check_result(check, "y", y, gate.shape()),
  };
  check.same_or_apart("y", y.tensor, "gate", gate);
  check.same_or_apart("y", y.tensor, "up", up);
  if (job.y) AMAXIS_DISPATCH(ctx, swiglu, job);
}

void swiglu_backward(Context& ctx, const TensorView& gate, const TensorView& up,
                     const TensorView& dy, const SwigluGradients& gradients) {
  const Check check(ctx, "swiglu_backward");
  const SwigluBackwardJob job{
      .gate = check_activation(check, "gate", gate),
      .up = check.input("up", up).like(gate).rows(),
      .dy = check.input("dy", dy).like(gate).rows(),
      .dgate = check_gradient(check, "gradients.gate", gradients.gate, gate.shape()),
      .dup = check_gradient(check, "gradients.up", gradients.up, gate.shape()),
  };
  for (const NamedTensor& input : {NamedTensor{"gate", gate}, {"up", up}, {"dy", dy}}) {
    check.same_or_apart("gradients.gate", gradients.gate.tensor, input.name, input.view);
    check.same_or_apart("gradients.up", gradients.up.tensor, input.name, input.view);
  }
  check.apart("gradients.up", gradients.up.tensor, "gradients.gate", gradients.gate.tensor);
  if (job.dgate || job.dup) AMAXIS_DISPATCH(ctx, swiglu_backward, job);
}

}  // namespace amaxis
