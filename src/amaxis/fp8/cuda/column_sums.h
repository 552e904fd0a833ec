// The sums of a tile's columns, from the patches that a cast holds anyway.
#pragma once

#include "amaxis/core/cuda/rows.h"
#include "amaxis/fp8/cuda/tile.h"
#include "amaxis/fp8/internal/backend.h"

namespace amaxis::cuda {

static_assert(kTileRows == kSummedRows);

// In shared memory, for patches of `Width` columns. The order of the additions is fixed.
template <int Width>
class ColumnSums {
 public:
  // The whole block calls this. `value(row, column)` is of its own patch, and zero outside x.
  template <class Value>
  __device__ __forceinline__ void store(const Matrix& sums, Corner tile, Value value) {
    Group<Width> own = {};
    unrolled<kPatchRows>(
        [&](int row) { unrolled<Width>([&](int column) { own[column] += value(row, column); }); });
    store_floats(&patches_[threadIdx.x / kPatchesPerSide][threadIdx.x % kPatchesPerSide * Width],
                 own.values);
    __syncthreads();
    const std::int64_t column = tile.column + threadIdx.x;
    if (threadIdx.x < kColumns && column < sums.columns) {
      float sum = 0.0f;
      unrolled<kPatchesPerSide>([&](int patch) { sum += patches_[patch][threadIdx.x]; });
      sums.row<float>(tile.row / kTileRows)[column] = sum;
    }
    __syncthreads();
  }

 private:
  static constexpr unsigned kColumns = Tiling<Width>::kColumns;

  alignas(16) float patches_[kPatchesPerSide][kColumns];
};

}  // namespace amaxis::cuda
