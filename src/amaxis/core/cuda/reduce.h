// Reductions in a fixed order, so results repeat from run to run. Blocks are one-dimensional and
// hold whole warps. Every thread of the warp or block must call, and every thread gets the result.
#pragma once

#include "amaxis/core/cuda/hw/builtins.h"

namespace amaxis::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kFullWarp = 0xFFFFFFFFu;

__device__ __forceinline__ int lane_index() {
  return static_cast<int>(threadIdx.x % kWarpSize);
}

__device__ __forceinline__ int warp_index() {
  return static_cast<int>(threadIdx.x / kWarpSize);
}

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// For floats this drops NaN, as fmaxf does.
struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

struct MaxKeepingNan {
  __device__ float operator()(float a, float b) const { return hw::max_keeping_nan(a, b); }
};

template <class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kFullWarp, value, distance));
  }
  return value;
}

// Contains barriers; may be called again at once.
template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
  __shared__ T partials[kWarpSize];
  value = warp_reduce(value, combine);
  if (lane_index() == 0) partials[warp_index()] = value;
  __syncthreads();
  value = partials[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarpSize; ++warp) {
    value = combine(value, partials[warp]);
  }
  __syncthreads();
  return value;
}

}  // namespace amaxis::cuda
