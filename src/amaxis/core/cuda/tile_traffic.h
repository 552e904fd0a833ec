// How shared tiles are streamed in from global memory, and how results leave them.
#pragma once

#include "amaxis/core/cuda/rows.h"
#include "amaxis/core/cuda/shared_tile.h"
#include "amaxis/core/internal/heads.h"

namespace amaxis::cuda {

__device__ __forceinline__ const std::byte* bytes_at(const Heads& halves, Place place, int column) {
  return static_cast<const std::byte*>(halves.data) + 2 * (halves.offset(place) + column);
}

// Passes `count` tiles through `Stages` buffers. `start(tile, stage)` starts a tile's copies, and
// `use(tile, stage)` runs when they have landed, together with any copies started before this call.
// All threads of the block must call. They end at a barrier, with no copy in flight.
template <int Stages, class Start, class Use>
__device__ __forceinline__ void pipeline(int count, Start start, Use use) {
  const auto start_group = [&](int tile) {
    if (tile < count) start(tile, tile % Stages);
    hw::commit_copies();
  };
  constexpr int kAhead = Stages > 1 ? Stages - 1 : 1;
  unrolled<kAhead>(start_group);
  for (int tile = 0; tile < count; ++tile) {
    hw::wait_for_copies<kAhead - 1>();
    __syncthreads();  // the tile has landed for all, and all have left the one before
    if constexpr (Stages > 1) start_group(tile + kAhead);
    use(tile, tile % Stages);
    if constexpr (Stages == 1) {
      __syncthreads();
      start_group(tile + 1);
    }
  }
  hw::wait_for_copies<0>();
  __syncthreads();
}

// Where a staged row goes, and what it is multiplied by. A factor of 0 gives zeros, not NaN.
struct RowTarget {
  Destination to;
  float factor;
};

// Writes the first `rows` rows, each of `width` elements, in 16-byte pieces. The block's first
// `threads` threads must call.
template <class Staged, class TargetOf>
__device__ __forceinline__ void emit_rows(const Staged& staged, int rows, int width,
                                          TargetOf target_of, unsigned threads = blockDim.x) {
  constexpr int kGroups = Staged::kColumns / kGroupWidth;
  for (int group = threadIdx.x; group < rows * kGroups; group += threads) {
    const int row = group / kGroups;
    const int column = group % kGroups * kGroupWidth;
    if (column >= width) continue;
    const RowTarget target = target_of(row);
    Group<kGroupWidth> values = {};
    if (target.factor != 0.0f) load_floats(&staged.values[row][column], values.values);
    unrolled<kGroupWidth>([&](int i) { values[i] *= target.factor; });
    emit(values, target.to, 0, column);
  }
}

}  // namespace amaxis::cuda
