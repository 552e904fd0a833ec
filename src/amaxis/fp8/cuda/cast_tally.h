// How the blocks of a cast kernel arrive at the whole tensor's amax.
#pragma once

#include "amaxis/core/cuda/device.h"
#include "amaxis/core/cuda/reduce.h"
#include "amaxis/fp8/internal/backend.h"

namespace amaxis::cuda {

// What blocks share, in the context's zeroed words. An amax is FP32 magnitude bits.
struct Tally {
  std::uint32_t first_pass_amax;
  std::uint32_t cast_amax;
  std::uint32_t finished_blocks;
};
static_assert(sizeof(Tally) <= kZeroedWords * sizeof(std::uint32_t));

inline Tally* tally_of(const Context& ctx) {
  return reinterpret_cast<Tally*>(zeroed_words(ctx));
}

__device__ __forceinline__ void merge_block_amax(float amax, std::uint32_t* total) {
  amax = block_reduce(amax, MaxKeepingNan{});
  if (threadIdx.x == 0) atomicMax(total, __float_as_uint(amax));
}

// Every thread calls this last. It is true in one thread of the last block, which alone has the
// whole tensor's amax, and knows that no block will read the tally again.
__device__ __forceinline__ bool finish_cast(const QuantizeJob& job, float amax, Tally* tally) {
  merge_block_amax(amax, &tally->cast_amax);
  if (threadIdx.x != 0) return false;
  __threadfence();
  if (atomicAdd(&tally->finished_blocks, 1u) != gridDim.x - 1) return false;
  __threadfence();
  job.observe(atomicExch(&tally->cast_amax, 0u));
  tally->first_pass_amax = 0;
  tally->finished_blocks = 0;
  return true;
}

}  // namespace amaxis::cuda
