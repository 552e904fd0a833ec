#include "linear_attention/delta_call.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "amaxis/reference/gated_delta.h"
#include "support/matrices.h"

namespace amaxis::test {
namespace {

constexpr std::int64_t kGuard = 64;

std::vector<float> unit_rows(std::vector<float> values, std::int64_t size) {
  for (auto row = values.begin(); row != values.end(); row += size) {
    const float norm = std::sqrt(std::inner_product(row, row + size, row, 0.0f));
    std::for_each(row, row + size, [&](float& value) { value /= norm; });
  }
  return values;
}

}  // namespace

DeltaValues::DeltaValues(const DeltaSizes& sizes)
    : q(random_values(sizes.keys().elements(), 1)),
      k(unit_rows(random_values(sizes.keys().elements(), 2), sizes.key_size)),
      v(random_values(sizes.values().elements(), 3)),
      g(random_values(sizes.gates().elements(), 4)),
      beta(random_values(sizes.betas().elements(), 5)),
      initial_state(random_values(sizes.states().elements(), 6)),
      dout(random_values(sizes.values().elements(), 7)),
      dfinal_state(random_values(sizes.states().elements(), 8)) {
  std::ranges::for_each(g, [](float& value) { value = -0.05f * std::abs(value); });
  std::ranges::for_each(beta, [](float& value) { value = 1 + std::tanh(value); });
}

DeltaCall::DeltaCall(Context& ctx, const DeltaSizes& sizes, const DeltaValues& values)
    : plan(ctx, sizes.offsets), ctx_(ctx), sizes_(sizes) {
  inputs = {guarded(values.q, sizes.dtype, sizes.keys()),
            guarded(values.k, sizes.dtype, sizes.keys()),
            guarded(values.v, sizes.dtype, sizes.values()),
            guarded(values.g, DType::f32, sizes.gates()),
            guarded(values.beta, DType::f32, sizes.betas()),
            guarded(values.initial_state, DType::f32, sizes.states()),
            &plan};
  upstream = {guarded(values.dout, sizes.dtype, sizes.values()),
              guarded(values.dfinal_state, DType::f32, sizes.states())};
  const std::array models = {
      inputs.v,    inputs.initial_state, inputs.q, inputs.k, inputs.v, inputs.g,
      inputs.beta, inputs.initial_state};
  std::ranges::transform(models, results.begin(), [&](const TensorView& model) {
    return guarded({}, model.dtype(), model.shape());
  });
}

TensorView DeltaCall::guarded(const std::vector<float>& values, DType dtype, const Shape& shape) {
  std::vector<float> all(shape.elements() + 2 * kGuard, NAN);
  std::ranges::copy(values, all.begin() + kGuard);
  memory_.push_back(from_floats(ctx_, all, dtype, {std::ssize(all)}));
  return memory_.back().slice(0, kGuard, kGuard + shape.elements()).reshape(shape);
}

void DeltaCall::expect_guards_untouched() {
  const auto is_nan = [](float value) { return std::isnan(value); };
  for (const Tensor& tensor : memory_) {
    const std::vector<float> all = to_floats(ctx_, tensor);
    EXPECT_TRUE(std::all_of(all.begin(), all.begin() + kGuard, is_nan));
    EXPECT_TRUE(std::all_of(all.end() - kGuard, all.end(), is_nan));
  }
}

void DeltaCall::run() {
  const ChunkStates saved = gated_delta(ctx_, inputs, forward_results());
  gated_delta_backward(ctx_, inputs, saved, upstream, gradients());
}

void DeltaCall::expect_matches_reference(double amplification) {
  const auto read = [&](const TensorView& view, std::int64_t columns) {
    return reference::read(ctx_, view.reshape({view.elements() / columns, columns}));
  };
  const std::int64_t keys = sizes_.key_size;
  const std::int64_t values = sizes_.value_size;
  const reference::DeltaSolution solution =
      reference::gated_delta({{read(inputs.q, keys), read(inputs.k, keys), read(inputs.v, values),
                               read(inputs.g, sizes_.per_channel ? keys : 1), read(inputs.beta, 1),
                               read(inputs.initial_state, values)},
                              sizes_.offsets,
                              sizes_.heads,
                              sizes_.key_heads,
                              1 / std::sqrt(static_cast<double>(keys))},
                             read(upstream.out, values), read(upstream.final_state, values));
  const reference::DeltaTensors& grads = solution.gradients;
  const std::array expected = {
      &solution.out, &solution.final_state, &grads.q, &grads.k, &grads.v, &grads.g,
      &grads.beta,   &grads.initial_state};
  const auto expect_first = [&](int count, const char* kernel) {
    for (int i = 0; i < count; ++i) {
      // Tensor cores get decayed operands, and FP16 has none under 2^-24.
      const double norm = expected[i]->norm();
      const double underflow = sizes_.dtype == DType::f16 && norm > 0 ? 0x1p-24 / norm : 0;
      const double tolerance = amplification * delta_tolerance(sizes_.dtype) + underflow;
      EXPECT_TRUE(is_close(to_floats(ctx_, results[i]), flat(*expected[i]), tolerance))
          << kernel << " result " << i << " in " << to_string(sizes_.dtype) << ", K " << keys
          << ", V " << values << (sizes_.per_channel ? ", by channel" : ", by head");
    }
  };

  run();
  expect_first(kResults, "chunked");
  for (const Result result : {out, final_state}) {
    copy(ctx_, guarded({}, results[result].dtype(), results[result].shape()), results[result]);
  }
  gated_delta_recurrent(ctx_, inputs, forward_results());
  expect_first(2, "recurrent");
  expect_guards_untouched();
}

}  // namespace amaxis::test
