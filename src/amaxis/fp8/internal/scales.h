#pragma once

#include "amaxis/core/internal/portable.h"
#include "amaxis/fp8/quantize.h"

namespace amaxis {

/// The scales of a [rows, columns] matrix of codes. A product sums over the columns.
struct Scales {
  float* data = nullptr;
  ScalePer per = ScalePer::tensor;
  std::int64_t row_stride = 0;    // 0 per tensor, and 1 per row
  std::int64_t block_stride = 0;  // 0 unless they vary along a row

  /// `block` counts runs of kScaleBlock columns.
  AMAXIS_PORTABLE float& at(std::int64_t row, std::int64_t block = 0) const {
    const std::int64_t line = per == ScalePer::tile ? row / kScaleBlock : row;
    return data[line * row_stride + block * block_stride];
  }
  AMAXIS_PORTABLE bool vary_along_rows() const {
    return per == ScalePer::run || per == ScalePer::tile;
  }
  bool operator==(const Scales&) const = default;
};

/// The shape that `ScalePer` gives.
inline Shape scales_shape(ScalePer per, std::int64_t rows, std::int64_t columns) {
  const std::int64_t blocks = ceil_div(columns, kScaleBlock);
  if (per == ScalePer::tile) return {ceil_div(rows, kScaleBlock), blocks};
  return {per == ScalePer::tensor ? 1 : rows, per == ScalePer::run ? blocks : 1};
}

/// The library's own scales lie as cuBLASLt reads them. Runs have their rows contiguous; tiles have
/// their blocks contiguous, and padded to a multiple of 4.
inline Scales packed_scales(float* data, ScalePer per, std::int64_t rows, std::int64_t columns) {
  if (per == ScalePer::tile) return {data, per, round_up(ceil_div(columns, kScaleBlock), 4), 1};
  return {data, per, per == ScalePer::tensor ? 0 : 1, per == ScalePer::run ? rows : 0};
}

/// The floats that packed_scales() takes.
inline std::int64_t packed_size(ScalePer per, std::int64_t rows, std::int64_t columns) {
  const Shape shape = scales_shape(per, rows, columns);
  return shape[0] * (per == ScalePer::tile ? round_up(shape[1], 4) : shape[1]);
}

}  // namespace amaxis
