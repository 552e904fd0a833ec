// A block takes one chunk.
#pragma once

#include "amaxis/core/cuda/rows.h"

namespace amaxis::cuda {

inline constexpr int kChunkThreads = 256;

inline LaunchShape chunk_shape(std::int64_t chunks) {
  return {.grid = static_cast<unsigned>(chunks), .block = kChunkThreads};
}

template <int Width>
struct GroupOf {};

// Calls visit(GroupOf<Width>{}, index) for this thread's share of a chunk: whole groups if the
// memory is `aligned` for vectors, and single elements for the rest.
template <class Visit>
__device__ __forceinline__ void for_each_in_chunk(const Matrix& chunk, bool aligned, Visit visit) {
  const int length = static_cast<int>(chunk.columns);
  const int thread = static_cast<int>(threadIdx.x);
  const int grouped = aligned ? length - length % kGroupWidth : 0;
  for (int index = thread * kGroupWidth; index < grouped; index += kChunkThreads * kGroupWidth) {
    visit(GroupOf<kGroupWidth>{}, index);
  }
  for (int index = grouped + thread; index < length; index += kChunkThreads) {
    visit(GroupOf<1>{}, index);
  }
}

}  // namespace amaxis::cuda
