// The warpgroup that brings tiles into shared memory for the others. It is the block's last.
#pragma once

#include "amaxis/core/cuda/hw/tma.h"
#include "amaxis/core/cuda/ring.h"
#include "amaxis/core/cuda/tensor_map.h"
#include "amaxis/core/cuda/tile_traffic.h"
#include "amaxis/core/cuda/warpgroup_tile.h"

namespace amaxis::cuda {

__device__ __forceinline__ int producer_thread() {
  return static_cast<int>(threadIdx.x) % kGroupThreads;
}

// One thread starts a whole tile's copy. Columns past the tensor's width become zero.
template <class Tile>
__device__ __forceinline__ void start_tma(Tile& tile, const HeadsMap& from, Place first,
                                          hw::Barrier& landed) {
  const int outer = from.batched ? static_cast<int>(first.outer) : 0;
  hw::expect_bytes(landed, sizeof(Tile));
  unrolled<Tile::kColumns / 64>([&](int block) {
    hw::load_box(tile.elements + block * 64 * Tile::kRows, from.map,
                 {64 * block, first.head, static_cast<int>(first.token), outer}, landed);
  });
}

// The warpgroup copies `rows` rows, at least one, from anywhere. The others become zero.
template <class Tile, class PlaceOf>
__device__ __forceinline__ void gather(Tile& tile, const Heads& from, int rows, PlaceOf place_of) {
  const Copier<kGroupThreads> copier{hw::fresh_thread_index() % kGroupThreads};
#pragma unroll 1
  for (int row = copier.first_row(); row < Tile::kRows; row += copier.kRowsAtOnce) {
    const Place place = place_of(row < rows ? row : 0);
    copier.copy_row(tile, row, bytes_at(from, place, copier.column()), row < rows ? from.width : 0);
  }
  hw::commit_copies();
  hw::wait_for_copies<0>();
  hw::fence_async_proxy();
}

// Inside Ring::fill. A tile that is cut short is gathered: TMA would bring the rows that follow,
// and a NaN in another sequence would survive its weight of zero.
template <class Tile, class PlaceOf>
__device__ __forceinline__ void produce(Tile& tile, const Heads& from, const HeadsMap& map,
                                        int rows, PlaceOf place_of, hw::Barrier& landed) {
  if (!map.usable || rows < Tile::kRows) return gather(tile, from, rows, place_of);
  if (producer_thread() == 0) start_tma(tile, map, place_of(0), landed);
}

}  // namespace amaxis::cuda
