#include "amaxis/core/cuda/activation.h"
#include "amaxis/core/cuda/rows.h"
#include "amaxis/layers/internal/swiglu_job.h"

namespace amaxis::cuda {
namespace {

template <class Packet>
__global__ void swiglu_kernel(SwigluJob job) {
  constexpr int kWidth = Packet::kWidth;
  const bool is_silu = job.function == GateFunction::silu;
  for_each_group<kWidth>(job.gate, [&](std::int64_t row, std::int64_t column) {
    const auto gate = Packet::fetch(job.gate, row, column).widen();
    const auto up = Packet::fetch(job.up, row, column).widen();
    const auto y = make_group<kWidth>(
        [&](int i) { return (is_silu ? gate[i] : 1.0f) * sigmoid(gate[i]) * up[i]; });
    emit(y, job.y, row, column);
  });
}

template <class Packet>
__global__ void swiglu_backward_kernel(SwigluBackwardJob job) {
  constexpr int kWidth = Packet::kWidth;
  const bool is_silu = job.function == GateFunction::silu;
  for_each_group<kWidth>(job.gate, [&](std::int64_t row, std::int64_t column) {
    const auto gate = Packet::fetch(job.gate, row, column).widen();
    const auto up = Packet::fetch(job.up, row, column).widen();
    const auto dy = Packet::fetch(job.dy, row, column).widen();
    Group<kWidth> dgate;
    Group<kWidth> dup;
    unrolled<kWidth>([&](int i) {
      const float gate_sigmoid = sigmoid(gate[i]);
      const float opening = is_silu ? gate[i] * gate_sigmoid : gate_sigmoid;
      const float slope =
          is_silu ? silu_slope(gate[i], gate_sigmoid) : gate_sigmoid * (1.0f - gate_sigmoid);
      dgate[i] = dy[i] * up[i] * slope;
      dup[i] = dy[i] * opening;
    });
    if (job.dgate) emit(dgate, job.dgate, row, column);
    if (job.dup) emit(dup, job.dup, row, column);
  });
}

}  // namespace

void swiglu(Context& ctx, const SwigluJob& job) {
  with_packet(job.gate, {job.up, job.y.matrix}, [&]<class Packet>(Packet) {
    launch(ctx, "swiglu", swiglu_kernel<Packet>,
           elementwise_shape(ctx, job.gate.elements() / Packet::kWidth), job);
  });
}

void swiglu_backward(Context& ctx, const SwigluBackwardJob& job) {
  const auto others = {job.up, job.dy, job.dgate.matrix, job.dup.matrix};
  with_packet(job.gate, others, [&]<class Packet>(Packet) {
    launch(ctx, "swiglu_backward", swiglu_backward_kernel<Packet>,
           elementwise_shape(ctx, job.gate.elements() / Packet::kWidth), job);
  });
}

}  // namespace amaxis::cuda
