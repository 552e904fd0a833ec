#pragma once

// The vector kernels under quantize and dequantize. One thread calls each on a tile.

#include "amaxis/fp8/internal/backend.h"

namespace amaxis::cpu {

struct CastKernels {
  /// The integer maximum of x's FP32 magnitude bits.
  std::uint32_t (*amax_bits)(const Matrix& x);
  /// Writes the codes of `x / scale`, and returns amax_bits(x) from the same pass.
  std::uint32_t (*encode)(const Matrix& x, float scale, const Matrix& codes);
  void (*decode)(const Matrix& codes, float scale, const Matrix& out);
  void (*transpose)(const Matrix& codes, const Matrix& transposed);
  /// Writes the sum of x's rows, added in order.
  void (*sum_columns)(const Matrix& x, float* sums);
};

CastKernels cast_kernels(const Context& ctx);

}  // namespace amaxis::cpu
