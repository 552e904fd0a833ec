#pragma once

#include <functional>
#include <string>
#include <vector>

#include "amaxis/reference/matrix.h"
#include "support/device_test.h"

namespace amaxis::test {

/// How one call's tensors are typed and placed.
struct Variant {
  DType activations = DType::f32;
  DType results = DType::f32;
  DType weights = DType::f32;
  std::int64_t margin = 0;  ///< columns on each side of every row
  bool accumulates = false;
};

/// Every float type in every place, with contiguous, strided and unaligned rows.
std::vector<Variant> variants();
std::string describe(const Variant& variant, const Shape& shape);

/// A result's memory, and what it held before the call.
struct Result {
  Tensor buffer;
  Output output;
  reference::Matrix before;
  std::int64_t margin = 0;

  operator const Output&() const { return output; }
};

/// Helpers for comparing a stateless operator with its reference. Random values differ from call
/// to call, and repeat from run to run.
class OperatorTest : public DeviceTest {
 protected:
  void TearDown() override { buffers_.clear(); }

  /// Random rows between margins of NaN. The fixture keeps the memory.
  TensorView activation(const Variant& variant, const Shape& shape, float deviation = 1.0f);
  Tensor weight(const Variant& variant, const Shape& shape);
  Tensor indices(const std::vector<std::int64_t>& values, DType dtype = DType::i64);

  Result result(const Variant& variant, const Shape& shape);
  Result weight_result(const Variant& variant, const Shape& shape);

  reference::Matrix read(const TensorView& view) { return reference::read(ctx(), view); }

  /// The result was overwritten by `expected`, or had it added, and its margins are untouched.
  ::testing::AssertionResult holds(const Result& got, const reference::Matrix& expected);

  /// `run` leaves the same bits in `results` with 1 and 3 threads. It must overwrite them.
  void expect_repeatable(const std::function<void(Context&)>& run,
                         const std::vector<TensorView>& results);

  /// For each element, whether it is finite: '.' if so and 'x' if not, with '|' after each row.
  std::string finite_map(const TensorView& view);

 private:
  std::vector<Tensor> buffers_;
  std::uint32_t seed_ = 0;
};

}  // namespace amaxis::test
