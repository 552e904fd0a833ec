#pragma once

// Matrix products on blocks that fit in cache: pack both operands, then multiply in register
// tiles. One thread calls these; GEMM and attention put their own loops around them.

#include <cstdint>

#include "amaxis/core/context.h"
#include "amaxis/core/dtype.h"
#include "amaxis/core/internal/portable.h"

namespace amaxis::cpu {

/// One FP32 value, or two BF16 values for a dot-product instruction.
using Word = float;

/// A block of an operand, indexed (outer, depth). Depth is the axis that is summed over.
struct TileSource {
  const void* data;
  DType dtype;  // any float or FP8 type
  std::int64_t outer;
  std::int64_t depth;
  std::int64_t line_stride;  // elements between lines along the axis that is not contiguous
  bool depth_contiguous;
  const void* const* lines = nullptr;  // each line's address, in place of `data` and the stride
};

/// `sums[rows, columns] (+)= left[rows, words] right[words, columns]`. Rows are rounded up to two
/// and columns to whole vectors: packing pads to that, and `sums` must have the room.
struct TileProduct {
  const Word* left;
  std::int64_t left_stride;
  const Word* right;  // in panels, as pack_right writes them
  std::int64_t panel_stride;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t words;
  float* sums;
  std::int64_t sums_stride;
  bool accumulate;
  // From one word of depth to the next. With other steps than packing's, FP32 matrices need none.
  std::int64_t left_step = 1;
  std::int64_t right_step = 0;  // 0: the panel width
  // If set, the product is multiplied by both before it is added. They are padded as `sums` is.
  const float* row_scales = nullptr;
  const float* column_scales = nullptr;
};

/// The longest side of a block that can be packed, in words.
constexpr std::int64_t kMaxPackedSide = 1024;

/// Rows of a register tile.
constexpr std::int64_t kTileRows = 6;

/// How one instruction set lays out and multiplies words.
struct TileLayout {
  std::int64_t lanes;
  std::int64_t panel_width;  // columns of a register tile
  bool pairs;                // words hold BF16 pairs

  /// Pairs are formed a vector apart, so their depth is padded to two vectors.
  std::int64_t words(std::int64_t depth) const {
    return pairs ? round_up(depth, 2 * lanes) / 2 : depth;
  }
  std::int64_t left_stride(std::int64_t depth) const { return round_up(words(depth), lanes); }
  std::int64_t panel_stride(std::int64_t depth) const { return left_stride(depth) * panel_width; }
  std::int64_t left_size(std::int64_t rows, std::int64_t depth) const {
    return round_up(rows, lanes) * left_stride(depth);
  }
  std::int64_t right_size(std::int64_t columns, std::int64_t depth) const {
    return ceil_div(columns, panel_width) * panel_stride(depth);
  }
};

struct TileKernels : TileLayout {
  /// To [outer, words].
  void (*pack_left)(const TileLayout& layout, const TileSource& source, Word* to);
  /// To [outer / panel_width, words, panel_width].
  void (*pack_right)(const TileLayout& layout, const TileSource& source, Word* to);
  void (*multiply)(const TileProduct& product);
};

/// The kernels for operands of `dtype`: on pairs if it fits BF16 and the CPU has the instruction.
TileKernels tile_kernels(const Context& ctx, DType dtype);

}  // namespace amaxis::cpu
