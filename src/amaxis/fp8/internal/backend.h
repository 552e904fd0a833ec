#pragma once

// Validated work for the FP8 back ends. All pointers are to the context's device.

#include "amaxis/core/context.h"
#include "amaxis/core/internal/matrix.h"
#include "amaxis/fp8/internal/scaling_rule.h"

namespace amaxis {

/// `x` may be empty: then the scale is still written and `carried` still merged, but `x` is not
/// observed.
struct QuantizeJob {
  Matrix x;
  DType format = DType::e4m3;
  Matrix codes{};       // [rows, columns]; skipped if its data is null
  Matrix transposed{};  // [columns, rows]; likewise
  float* used_scale = nullptr;

  // If `primed` is set and points to a nonzero flag, the scale is `*stored_scale`. Otherwise it is
  // current_scale() of x under `rule`.
  ScaleRule rule{};
  const std::int32_t* primed = nullptr;
  const float* stored_scale = nullptr;

  Observation* observation = nullptr;  // if set, x's observation merges into it
  bool replace_observation = false;    // or replaces it

  // If set, `*carried` merges into `*carried_into`: a cached weight's observation rides along with
  // the cast of the input, which saves a launch.
  const Observation* carried = nullptr;
  Observation* carried_into = nullptr;
};

/// Not empty.
struct DequantizeJob {
  Matrix codes;
  const float* scale;
  Matrix out;
};

struct AdvanceJob {
  ScalingState::Record* const* records;
  std::int64_t count;  // at least 1
};

/// One side of a product, indexed (outer, k), where outer is m for `a` and n for `b`.
struct MatmulOperand {
  Matrix stored;                 // [outer, k] if k_major, else [k, outer]
  bool k_major = true;           // k is the contiguous axis
  const float* scale = nullptr;  // set exactly when the dtype is FP8
  bool scale_per_outer = false;  // a contiguous vector in place of one value
};

/// `c[m, n] (+)= Σk a(m, k) b(n, k) * scale_a * scale_b + bias[n]`. Both operands are FP8, in any
/// pair of formats, or both have one float type, and then `c` has that type or FP32. m and n are at
/// least 1; k may be 0.
struct MatmulJob {
  MatmulOperand a;
  MatmulOperand b;
  std::int64_t k = 0;
  Matrix c{};
  bool accumulate = false;
  Matrix bias{};        // [1, n] of any float type; skipped if its data is null
  bool native = false;  // on FP8 tensor cores; only set if the device and formats allow
  bool fast_accumulate = false;
};

namespace cpu {
void quantize(Context& ctx, const QuantizeJob& job);
void dequantize(Context& ctx, const DequantizeJob& job);
void advance(Context& ctx, const AdvanceJob& job);
void matmul(Context& ctx, const MatmulJob& job);
}  // namespace cpu

namespace cuda {
void quantize(Context& ctx, const QuantizeJob& job);
void dequantize(Context& ctx, const DequantizeJob& job);
void advance(Context& ctx, const AdvanceJob& job);
void matmul(Context& ctx, const MatmulJob& job);
/// Compute capability 8.9 or later.
bool has_fp8_tensor_cores(const Context& ctx);
}  // namespace cuda

}  // namespace amaxis
