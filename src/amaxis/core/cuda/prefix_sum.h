// Sums over the threads that come before each one in a block.
#pragma once

#include <cstdint>

#include "amaxis/core/cuda/reduce.h"

namespace amaxis::cuda {

struct Prefix {
  std::int32_t before = 0;  // without the caller's own value
  std::int32_t total = 0;
};

// All threads of a block of `Warps` warps must call. Contains barriers; may be called again at
// once.
template <int Warps>
__device__ __forceinline__ Prefix block_prefix(std::int32_t value) {
  __shared__ std::int32_t warp_totals[Warps];
  std::int32_t up_to_here = value;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const std::int32_t below = __shfl_up_sync(kFullWarp, up_to_here, distance);
    if (lane_index() >= distance) up_to_here += below;
  }
  if (lane_index() == kWarpSize - 1) warp_totals[warp_index()] = up_to_here;
  __syncthreads();
  Prefix prefix{up_to_here - value};
#pragma unroll
  for (int warp = 0; warp < Warps; ++warp) {
    if (warp < warp_index()) prefix.before += warp_totals[warp];
    prefix.total += warp_totals[warp];
  }
  __syncthreads();
  return prefix;
}

}  // namespace amaxis::cuda
