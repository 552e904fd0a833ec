// A thread's 8 x 8 elements of a 128 x 128 tile, and the amaxes of that tile's rows and columns.
#pragma once

#include "amaxis/core/cuda/reduce.h"
#include "amaxis/fp8/cuda/encoder.h"
#include "amaxis/fp8/cuda/tile.h"
#include "amaxis/fp8/quantize.h"

namespace amaxis::cuda {

inline constexpr int kPatchSide = kPatchRows;
using SquareTiling = Tiling<kPatchSide>;
static_assert(kTileRows == kScaleBlock && SquareTiling::kColumns == kScaleBlock);

// Where this thread's patch starts in the tile.
__device__ __forceinline__ unsigned first_own_row() {
  return threadIdx.x / kPatchesPerSide * kPatchSide;
}

__device__ __forceinline__ unsigned first_own_column() {
  return threadIdx.x % kPatchesPerSide * kPatchSide;
}

// Kept as it is stored, which halves the registers of 16-bit types. Zero outside the plane.
template <class T>
class SquarePatch {
 public:
  __device__ __forceinline__ SquarePatch(const Plane& x, Corner corner) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const std::int64_t byte = corner.column * std::int64_t{sizeof(T)} + part * kVectorBytes;
      parts_[part] = {};
      if (x.remaining(corner.row, byte) > 0) parts_[part] = load_patch<4>(x, corner.row, byte);
    }
  }

  __device__ __forceinline__ float at(int row, int column) const {
    constexpr int kPerWord = kVectorWidth<T> / 4;
    const Words<4>& vector = parts_[column / kVectorWidth<T>].rows[row];
    float values[kPerWord];
    unpack_word<T>(vector.word[column % kVectorWidth<T> / kPerWord], values);
    return values[column % kPerWord];
  }

 private:
  static constexpr int kParts = kPatchSide / kVectorWidth<T>;
  Patch<4> parts_[kParts];
};

// A tile has as many rows and columns together as the block has threads, so each thread looks after
// one line: the first half after the rows.
struct OwnLine {
  __device__ __forceinline__ OwnLine(const Matrix& x, Corner tile)
      : is_row(threadIdx.x < kTileRows),
        index((is_row ? tile.row : tile.column) + threadIdx.x % kTileRows),
        block((is_row ? tile.column : tile.row) / kScaleBlock),
        exists(index < (is_row ? x.rows : x.columns)),
        among_all_lines(is_row ? index : x.rows + index) {}

  bool is_row;
  std::int64_t index;  // in the matrix
  std::int64_t block;  // which run of that line the tile holds
  bool exists;
  std::int64_t among_all_lines;  // the matrix's rows, then its columns
};

// In shared memory. A warp holds two patches of each column, and all patches of its rows.
class LineAmaxes {
 public:
  // The whole block calls this, and gets the amax of its own line: NaN if that holds one.
  template <class T>
  __device__ __forceinline__ float reduce(const SquarePatch<T>& patch) {
#pragma unroll
    for (int line = 0; line < kPatchSide; ++line) {
      const float of_row =
          over_lanes<1, kPatchesPerSide>(amax_of([&](int i) { return patch.at(line, i); }));
      const float of_column =
          over_lanes<kPatchesPerSide, kWarpSize>(amax_of([&](int i) { return patch.at(i, line); }));
      if (first_own_column() == 0) rows_[first_own_row() + line] = of_row;
      if (lane_index() < kPatchesPerSide)
        columns_[warp_index()][first_own_column() + line] = of_column;
    }
    __syncthreads();
    const unsigned line = threadIdx.x % kTileRows;
    const float amax = threadIdx.x < kTileRows
                           ? rows_[line]
                           : amax_of([&](int warp) { return columns_[warp][line]; });
    __syncthreads();
    return amax;
  }

 private:
  static constexpr int kWarps = kTileThreads / kWarpSize;
  static_assert(kWarps == kPatchSide);

  template <class Value>
  __device__ __forceinline__ static float amax_of(Value value) {
    float amax = fabsf(value(0));
#pragma unroll
    for (int i = 1; i < kPatchSide; ++i) {
      amax = hw::max_keeping_nan(amax, fabsf(value(i)));
    }
    return amax;
  }

  // Over the lanes whose indices differ only in the bits from `First` up to `End`.
  template <int First, int End>
  __device__ __forceinline__ static float over_lanes(float amax) {
#pragma unroll
    for (int distance = First; distance < End; distance *= 2) {
      amax = hw::max_keeping_nan(amax, __shfl_xor_sync(kFullWarp, amax, distance));
    }
    return amax;
  }

  float rows_[kTileRows];
  float columns_[kWarps][kTileRows];
};

}  // namespace amaxis::cuda
