#pragma once

// How the casts cut a matrix into tasks.

#include <algorithm>
#include <atomic>

#include "amaxis/core/cpu/parallel.h"
#include "amaxis/fp8/internal/backend.h"

namespace amaxis::cpu {

struct Tile {
  std::int64_t row;
  std::int64_t column;
  std::int64_t rows;
  std::int64_t columns;

  Tile transposed() const { return {column, row, columns, rows}; }
};

inline Matrix part_of(const Matrix& matrix, const Tile& tile) {
  const std::int64_t offset = tile.row * matrix.row_stride + tile.column;
  return {static_cast<std::byte*>(matrix.data) + offset * size_of(matrix.dtype), matrix.dtype,
          tile.rows, tile.columns, matrix.row_stride};
}

// Where the column sums of a tile of kSummedRows go.
inline float* sums_of(const QuantizeJob& job, const Tile& tile) {
  return job.column_sums.row<float>(tile.row / kSummedRows) + tile.column;
}

// Cuts a matrix that is not empty into one tile per task.
class Tiling {
 public:
  Tiling(const Matrix& matrix, std::int64_t tile_rows, std::int64_t tile_columns)
      : matrix_(matrix), tile_rows_(tile_rows), tile_columns_(tile_columns) {}

  static Tiling streaming(const Matrix& matrix) {
    constexpr std::int64_t kElements = 4 * kTaskElements;
    return {matrix, ceil_div(kElements, matrix.columns), std::min(matrix.columns, kElements)};
  }

  std::int64_t count() const { return ceil_div(matrix_.rows, tile_rows_) * across(); }

  Tile operator[](std::int64_t index) const {
    const std::int64_t row = index / across() * tile_rows_;
    const std::int64_t column = index % across() * tile_columns_;
    return {row, column, std::min(tile_rows_, matrix_.rows - row),
            std::min(tile_columns_, matrix_.columns - column)};
  }

 private:
  std::int64_t across() const { return ceil_div(matrix_.columns, tile_columns_); }

  Matrix matrix_;
  std::int64_t tile_rows_;
  std::int64_t tile_columns_;
};

// Tasks may call this at once on one value.
inline void raise_to(std::uint32_t& largest, std::uint32_t bits) {
  const std::atomic_ref shared(largest);
  std::uint32_t seen = shared.load(std::memory_order_relaxed);
  while (bits > seen && !shared.compare_exchange_weak(seen, bits, std::memory_order_relaxed)) {
  }
}

// The largest of `tile_amax(task)` over all tasks.
template <typename TileAmax>
std::uint32_t parallel_max(const Context& ctx, std::int64_t tasks, const TileAmax& tile_amax) {
  std::uint32_t largest = 0;
  parallel_for(ctx, tasks,
               [&](std::int64_t task, int /*worker*/) { raise_to(largest, tile_amax(task)); });
  return largest;
}

}  // namespace amaxis::cpu
