#include "support/operator_test.h"

#include <fmt/core.h>

#include <cmath>

namespace amaxis::test {

std::vector<Variant> variants() {
  using enum DType;
  return {{f32, f32, f32, 0, false},  {bf16, bf16, f32, 8, false}, {f16, f16, f16, 0, true},
          {bf16, f32, bf16, 3, true}, {f32, bf16, f32, 8, true},   {f16, f16, f32, 1, false}};
}

std::string describe(const Variant& variant, const Shape& shape) {
  return fmt::format("{} {} to {}, {} weights, margin {}{}", to_string(shape),
                     to_string(variant.activations), to_string(variant.results),
                     to_string(variant.weights), variant.margin,
                     variant.accumulates ? ", accumulated" : "");
}

TensorView OperatorTest::activation(const Variant& variant, const Shape& shape, float deviation) {
  const Shape padded = shape.with(-1, shape[-1] + 2 * variant.margin);
  const TensorView view = buffers_.emplace_back(poisoned(variant.activations, padded))
                              .slice(-1, variant.margin, variant.margin + shape[-1]);
  cast(ctx(), random(variant.activations, shape, ++seed_, deviation), view);
  return view;
}

Tensor OperatorTest::weight(const Variant& variant, const Shape& shape) {
  return random(variant.weights, shape, ++seed_);
}

Tensor OperatorTest::indices(const std::vector<std::int64_t>& values, DType dtype) {
  const std::vector<std::int32_t> narrow(values.begin(), values.end());
  const void* host = dtype == DType::i32 ? static_cast<const void*>(narrow.data()) : values.data();
  Tensor device(ctx(), dtype, {std::ssize(values)});
  copy(ctx(), TensorView(host, dtype, Device::cpu(), device.shape()), device);
  return device;
}

Result OperatorTest::result(const Variant& variant, const Shape& shape) {
  const Shape padded = shape.with(-1, shape[-1] + 2 * variant.margin);
  Tensor buffer = random(variant.results, padded, ++seed_);
  const TensorView view = buffer.slice(-1, variant.margin, variant.margin + shape[-1]);
  if (!variant.accumulates) cast(ctx(), poisoned(variant.results, shape), view);
  reference::Matrix before = read(buffer);
  return {std::move(buffer), variant.accumulates ? accumulate(view) : Output(view),
          std::move(before), variant.margin};
}

Result OperatorTest::weight_result(const Variant& variant, const Shape& shape) {
  return result({.results = variant.weights, .accumulates = variant.accumulates}, shape);
}

::testing::AssertionResult OperatorTest::holds(const Result& got,
                                               const reference::Matrix& expected) {
  const std::vector<float> after = floats(got.buffer);
  std::vector<float> values;
  std::vector<double> wanted;
  for (std::int64_t i = 0; i < std::ssize(after); ++i) {
    const std::int64_t column = i % got.before.cols() - got.margin;
    const double before = got.before.data()[i];
    if (column >= 0 && column < expected.cols()) {
      values.push_back(after[i]);
      wanted.push_back(expected.data()[wanted.size()] + (got.output.accumulates ? before : 0));
    } else if (after[i] != before) {
      return ::testing::AssertionFailure() << "margin element " << i << " was written";
    }
  }
  return is_close(values, wanted, tolerance_of(got.buffer.dtype()));
}

void OperatorTest::expect_repeatable(const std::function<void(Context&)>& run,
                                     const std::vector<TensorView>& results) {
  const auto values_with = [&](int threads) {
    for (const TensorView& view : results) {
      cast(ctx(), poisoned(view.dtype(), view.shape()), view);
    }
    ctx().synchronize();
    const auto other = make_context({.threads = threads});
    run(*other);
    other->synchronize();
    std::vector<float> all;
    for (const TensorView& view : results) {
      const std::vector<float> values = floats(view);
      all.insert(all.end(), values.begin(), values.end());
    }
    return all;
  };
  EXPECT_TRUE(is_close(values_with(1), values_with(3), 0.0));
}

std::string OperatorTest::finite_map(const TensorView& view) {
  std::string map;
  std::int64_t count = 0;
  for (const float value : floats(view)) {
    map += std::isfinite(value) ? '.' : 'x';
    if (++count % view.size(-1) == 0) map += '|';
  }
  return map;
}

}  // namespace amaxis::test
