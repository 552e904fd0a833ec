#pragma once

// The vector kernels under casts with many scales. One thread calls each on a tile of at most
// kScaleBlock rows and columns.

#include "amaxis/fp8/internal/backend.h"

namespace amaxis::cpu {

/// A value for each of a tile's rows and columns.
template <typename T>
struct PerLine {
  T rows[kScaleBlock];
  T columns[kScaleBlock];
};

struct BlockKernels {
  /// FP32 magnitude bits. Entries past the tile's edges are zero.
  void (*line_amaxes)(const Matrix& x, PerLine<std::uint32_t>& amaxes);
  /// Writes the codes of x by its rows' scales, and by its columns'. Either copy may be absent.
  void (*encode)(const Matrix& x, const PerLine<float>& scales, bool all_finite,
                 const Matrix& by_row, const Matrix& by_column);
};

BlockKernels block_kernels(const Context& ctx, DType source, DType format);

}  // namespace amaxis::cpu
