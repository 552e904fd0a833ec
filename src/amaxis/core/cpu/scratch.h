#pragma once

#include <cstdint>

#include "amaxis/core/internal/matrix.h"
#include "amaxis/core/tensor.h"

namespace amaxis::cpu {

/// FP32 rows from the pool. Each is padded to whole cache lines, so that kernels may use whole
/// vectors and threads share no line.
class ScratchRows {
 public:
  ScratchRows(Context& ctx, std::int64_t rows, std::int64_t columns)
      : memory_(ctx, DType::f32, {rows, round_up(columns, kLineFloats)}),
        matrix_{memory_.data(), DType::f32, rows, columns, memory_.size(1)} {}

  const Matrix& matrix() const { return matrix_; }
  float* row(std::int64_t index) const { return matrix_.row<float>(index); }
  std::int64_t stride() const { return matrix_.row_stride; }

 private:
  static constexpr std::int64_t kLineFloats = 16;

  Tensor memory_;
  Matrix matrix_;
};

}  // namespace amaxis::cpu
