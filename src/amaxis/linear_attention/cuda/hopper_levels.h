// Decayed copies of a chunk's q and k, for the Hopper kernels, which have both in shared memory.
#pragma once

#include "amaxis/linear_attention/cuda/decays.h"
#include "amaxis/linear_attention/cuda/hopper_inputs.h"

namespace amaxis::cuda {

// A warpgroup is a half of the warps, and its 64 rows are the chunk's tokens.
static_assert(kChunkThreads == 2 * kGroupThreads && kChunk == kGroupRows);

template <class T>
using HopperLevel = LevelTiles<T, kHopperHeadSize>;
using HopperWeights = Weights<kHopperHeadSize>;

// to = tokens * weights * factor. All threads must call.
template <class T>
__device__ __forceinline__ void weigh_tile(HeadTile<T>& to, const HeadTile<T>& tokens,
                                           const HopperWeights& weights, float factor = 1.0f) {
  fill_tile(to, [&](int row, int column) {
    Group<kGroupWidth> values;
    load_floats(tokens.element(row, column), values.values);
    return weighed(values, &weights.values[row][column], factor);
  });
}

// Comes between all threads' stores to a tile and the products that read it.
__device__ __forceinline__ void publish_tiles() {
  hw::fence_async_proxy();
  __syncthreads();
}

// All threads must call.
template <class T>
__device__ __forceinline__ void weigh_level(HopperLevel<T>& to, const HopperLevel<T>& tokens,
                                            const HopperWeights& weights) {
  weigh_tile(to.q, tokens.q, weights);
  weigh_tile(to.k, tokens.k, weights);
  publish_tiles();
}

}  // namespace amaxis::cuda
