#include "amaxis/torch/operators.h"

#include <ATen/ops/empty.h>

#include "amaxis/core/error.h"
#include "amaxis/torch/internal/autograd.h"

namespace amaxis::nn {
namespace {

struct GatePasses {
  decltype(&swiglu) forward;
  decltype(&swiglu_backward) backward;
};

GatePasses passes_of(GateFunction function) {
  switch (function) {
    case GateFunction::silu: return {swiglu, swiglu_backward};
    case GateFunction::sigmoid: return {glu, glu_backward};
    case GateFunction::gelu: return {geglu, geglu_backward};
    case GateFunction::gelu_tanh: return {geglu_tanh, geglu_tanh_backward};
  }
  throw Error("gated: function: expected silu, sigmoid, gelu or gelu_tanh");
}

}  // namespace

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, const RmsNormOptions& options) {
  const Tensors inputs = {with_even_rows(x), with_contiguous_last_axis(weight)};
  return differentiable(inputs, [&](Context& ctx) -> ForwardResult {
    const at::Tensor y = at::empty(x.sizes(), x.options());
    amaxis::rms_norm(ctx, view_of(inputs[0]), view_of(inputs[1]), view_of(y), options);
    return {{y}, inputs, [options](const BackwardCall& call) {
              rms_norm_backward(call.ctx, view_of(call.saved[0]), view_of(call.saved[1]),
                                view_of(with_even_rows(call.upstream[0])),
                                {view_of(call.gradients[0]), view_of(call.gradients[1])}, options);
            }};
  })[0];
}

at::Tensor gated(const at::Tensor& gate, const at::Tensor& up, GateFunction function) {
  const GatePasses passes = passes_of(function);
  const Tensors inputs = {autocast(with_even_rows(gate)), autocast(with_even_rows(up))};
  return differentiable(inputs, [&](Context& ctx) -> ForwardResult {
    const at::Tensor y = at::empty(gate.sizes(), inputs[0].options());
    passes.forward(ctx, view_of(inputs[0]), view_of(inputs[1]), view_of(y));
    return {{y}, inputs, [passes](const BackwardCall& call) {
              passes.backward(call.ctx, view_of(call.saved[0]), view_of(call.saved[1]),
                              view_of(with_even_rows(call.upstream[0])),
                              {view_of(call.gradients[0]), view_of(call.gradients[1])});
            }};
  })[0];
}

at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                         const CrossEntropyOptions& options) {
  const Tensors inputs = {with_even_rows(logits)};
  const at::Tensor dense_targets = targets.defined() ? targets.contiguous() : targets;
  const Tensors gradients = early_gradients(inputs);
  return differentiable(inputs, [&](Context& ctx) -> ForwardResult {
    const at::Tensor loss = at::empty({}, logits.options().dtype(at::kFloat));
    amaxis::cross_entropy(
        ctx, view_of(inputs[0]), view_of(dense_targets),
        {.loss = view_of(loss).reshape({1}), .logits_gradient = view_of(gradients[0])}, options);
    return {{loss}, gradients, scale_saved_gradients};
  })[0];
}

}  // namespace amaxis::nn
