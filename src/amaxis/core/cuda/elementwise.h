// The loop of a kernel that treats each element of a matrix alone.
#pragma once

#include <cstdint>

#include "amaxis/core/cuda/launch.h"
#include "amaxis/core/cuda/vector.h"
#include "amaxis/core/internal/matrix.h"

namespace amaxis::cuda {

// Elements that a thread takes at once when rows allow vectors; otherwise it takes one.
inline constexpr int kGroupWidth = 8;

// Whether every group of kGroupWidth elements is whole, and aligned for vector accesses.
inline bool has_whole_groups(const Matrix& matrix) {
  const std::int64_t bytes = size_of(matrix.dtype);
  const std::int64_t alignment = std::min<std::int64_t>(kGroupWidth * bytes, kVectorBytes);
  return matrix.columns % kGroupWidth == 0 &&
         reinterpret_cast<std::uintptr_t>(matrix.data) % alignment == 0 &&
         (matrix.rows == 1 || matrix.row_stride * bytes % alignment == 0);
}

// A contiguous matrix as one row, which needs no division to index.
inline Matrix flattened(const Matrix& matrix) {
  return {matrix.data, matrix.dtype, 1, matrix.elements(), matrix.elements()};
}

inline LaunchShape elementwise_shape(const Context& ctx, std::int64_t groups) {
  constexpr int kThreads = 256;
  constexpr int kBlocksPerMultiprocessor = 8;
  return {.grid = striding_grid(ctx, ceil_div(groups, kThreads), kBlocksPerMultiprocessor),
          .block = kThreads};
}

// Calls visit(row, column) for this thread's share of the groups of `Width` elements.
template <int Width, class Visit>
__device__ __forceinline__ void for_each_group(const Matrix& matrix, Visit visit) {
  const std::int64_t per_row = matrix.columns / Width;
  const std::int64_t threads = std::int64_t{gridDim.x} * blockDim.x;
  for (std::int64_t group = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
       group < matrix.rows * per_row; group += threads) {
    const std::int64_t row = matrix.rows == 1 ? 0 : group / per_row;
    visit(row, (group - row * per_row) * Width);
  }
}

// Overwrites `Width` elements, or adds to them in FP32.
template <class T, int Width>
__device__ __forceinline__ void write_group(T* target, float (&values)[Width], bool accumulate) {
  if (accumulate) {
    float old[Width];
    load_floats(target, old);
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      values[i] = __fadd_rn(values[i], old[i]);
    }
  }
  store_floats(target, values);
}

}  // namespace amaxis::cuda
