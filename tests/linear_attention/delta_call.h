#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "amaxis/linear_attention/gated_delta.h"
#include "support/device_test.h"

namespace amaxis::test {

struct DeltaSizes {
  std::vector<std::int64_t> offsets;
  std::int64_t key_heads = 1;
  std::int64_t heads = 1;
  std::int64_t key_size = 16;
  std::int64_t value_size = 16;
  bool per_channel = false;
  DType dtype = DType::bf16;

  std::int64_t tokens() const { return offsets.back(); }
  std::int64_t sequences() const { return std::ssize(offsets) - 1; }
  Shape keys() const { return {tokens(), key_heads, key_size}; }
  Shape values() const { return {tokens(), heads, value_size}; }
  Shape betas() const { return {tokens(), heads}; }
  Shape gates() const { return per_channel ? Shape{tokens(), heads, key_size} : betas(); }
  Shape states() const { return {sequences(), heads, key_size, value_size}; }
};

/// About six rounded operands lie on the way to a result, and in FP32 a chunk's terms cancel in
/// part. `amaxis check` has the same limit.
inline double delta_tolerance(DType dtype) {
  return 0x1p-17 + 3 * tolerance_of(dtype);
}

/// Random inputs, with unit keys and weak gates, for a test to change.
struct DeltaValues {
  explicit DeltaValues(const DeltaSizes& sizes);

  std::vector<float> q, k, v, g, beta, initial_state, dout, dfinal_state;
};

/// The tensors of one forward and backward call. NaN lies on both sides of each.
class DeltaCall {
 public:
  enum Result : std::uint8_t { out, final_state, dq, dk, dv, dg, dbeta, dinitial_state, kResults };

  DeltaCall(Context& ctx, const DeltaSizes& sizes, const DeltaValues& values);

  /// Forward and backward.
  void run();
  /// Runs, and compares all eight results and those of the recurrent kernel with the reference's.
  /// Ill-conditioned inputs make every error `amplification` times larger.
  void expect_matches_reference(double amplification = 1);

  DeltaResults forward_results() const { return {results[out], results[final_state]}; }
  DeltaGradients gradients() const {
    return {results[dq], results[dk],    results[dv],
            results[dg], results[dbeta], results[dinitial_state]};
  }

  SequencePlan plan;
  DeltaInputs inputs;
  DeltaResults upstream;
  std::array<TensorView, kResults> results;

 private:
  TensorView guarded(const std::vector<float>& values, DType dtype, const Shape& shape);
  void expect_guards_untouched();

  Context& ctx_;
  DeltaSizes sizes_;
  std::vector<Tensor> memory_;
};

}  // namespace amaxis::test
