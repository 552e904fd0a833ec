// Tiles in shared memory.
#pragma once

#include "amaxis/core/cuda/hw/async_copy.h"
#include "amaxis/core/cuda/vector.h"

namespace amaxis::cuda {

struct Corner {
  unsigned row;
  unsigned column;
};

// 16-bit elements, in blocks of up to 64 columns. The 16-byte chunks of each row are permuted so
// that a chunk of 8 consecutive rows, which is what ldmatrix reads, lies in 8 different bank
// groups.
template <class T, int Rows, int Columns>
struct alignas(128) SharedTile {
  using Element = T;
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kBlockColumns = Columns < 64 ? Columns : 64;
  static_assert(sizeof(T) == 2 && Columns % kBlockColumns == 0 && 64 % kBlockColumns == 0);

  T elements[Rows * Columns];

  // A corner's coordinates are multiples of 8, and `column` may not carry into its bits. Callers
  // put what varies by lane in (row, column), so that most addresses are one register and a
  // constant.
  __device__ __forceinline__ static unsigned index(Corner corner, unsigned row, unsigned column) {
    const unsigned flipped_chunk = row / (64 / kBlockColumns) % (kBlockColumns / 8);
    const unsigned own = row * kBlockColumns + (column ^ flipped_chunk * 8);
    const unsigned first_line = corner.column / kBlockColumns * Rows + corner.row;
    return (own ^ corner.column % kBlockColumns) + first_line * kBlockColumns;
  }
  __device__ __forceinline__ T* at(Corner corner, unsigned row, unsigned column) {
    return &elements[index(corner, row, column)];
  }
  __device__ __forceinline__ const T* at(Corner corner, unsigned row, unsigned column) const {
    return &elements[index(corner, row, column)];
  }

  // For any row and column. It stays contiguous up to the next multiple of 8 columns.
  __device__ __forceinline__ T* element(unsigned row, unsigned column) {
    return at({0, column & ~7u}, row, column & 7);
  }
  __device__ __forceinline__ const T* element(unsigned row, unsigned column) const {
    return at({0, column & ~7u}, row, column & 7);
  }

  // Rounds two values into an even column and the next.
  __device__ __forceinline__ void store_pair(Corner corner, int row, int column,
                                             const float (&pair)[2]) {
    hw::store(at(corner, row, column), pack_word<T>(pair));
  }
};

// A part that some shapes of a kernel lack.
template <class T, int Rows>
struct SharedTile<T, Rows, 0> {
  static constexpr int kColumns = 0;
};

// This thread's part in copying a tile: 8 threads share a row, 128 bytes at a time.
template <int Threads>
struct Copier {
  static constexpr int kRowsAtOnce = Threads / 8;

  unsigned thread = hw::fresh_thread_index();

  __device__ __forceinline__ int first_row() const { return static_cast<int>(thread / 8); }

  __device__ __forceinline__ int column() const { return static_cast<int>(thread % 8) * 8; }

  // Calls visit(row).
  template <int Rows, class Visit>
  __device__ __forceinline__ void for_each_row(Visit visit) const {
#pragma unroll
    for (int skipped = 0; skipped < Rows; skipped += kRowsAtOnce) {
      const int row = skipped + first_row();
      if (Rows % kRowsAtOnce == 0 || row < Rows) visit(row);
    }
  }

  // Starts copying `width` elements, a multiple of 8. The rest of the row becomes zero. `source`
  // points at this thread's column.
  template <class Tile>
  __device__ __forceinline__ void copy_row(Tile& tile, int row, const std::byte* source,
                                           int width) const {
    static_assert(Tile::kColumns % 64 == 0);

#pragma unroll
    for (int block = 0; block < Tile::kColumns; block += 64) {
      hw::copy_async(tile.at({0, static_cast<unsigned>(block)}, row, column()), source + 2 * block,
                     column() < width - block);
    }
  }
};

// FP32 results on their way out. The padding spreads a warp's pairs over all banks.
template <int Rows, int Columns>
struct alignas(16) StagedTile {
  static constexpr int kColumns = Columns;
  float values[Rows][Columns + 8];

  __device__ __forceinline__ void store_pair(Corner corner, int row, int column,
                                             const float (&pair)[2]) {
    hw::store(&values[corner.row + row][corner.column + column],
              uint2{__float_as_uint(pair[0]), __float_as_uint(pair[1])});
  }
};

// The block's dynamic shared memory, as a `Layout`.
template <class Layout>
__device__ __forceinline__ Layout& shared_as() {
  return *static_cast<Layout*>(hw::dynamic_shared());
}

}  // namespace amaxis::cuda
