// Matrix products of a warpgroup on 9.0, which run while its threads go on. Operands are those of
// warp_tile.h, in tiles of whole 64-column blocks that start at multiples of 1024 bytes.
#pragma once

#include "amaxis/core/cuda/hw/wgmma.h"
#include "amaxis/core/cuda/warp_tile.h"

namespace amaxis::cuda {

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpSize;
inline constexpr int kGroupRows = 64;

// Through a shuffle, so that the compiler knows it to be the same in all lanes.
__device__ __forceinline__ int warpgroup_index() {
  return __shfl_sync(kFullWarp, static_cast<int>(threadIdx.x) / kGroupThreads, 0);
}

// The block's dynamic shared memory, as a `Layout` that has its tiles first.
template <class Layout>
__device__ __forceinline__ Layout& aligned_shared_as() {
  return *static_cast<Layout*>(hw::swizzle_aligned_shared());
}

// A warp's 16 rows of its warpgroup's [64, Columns].
template <int Columns>
using GroupSums = WarpTile<16, Columns>;

// The first of those rows.
__device__ __forceinline__ int first_group_row() {
  return warp_index() % kGroupWarps * 16;
}

// A warpgroup's [64, Depth], rounded to T, as the first operand of a product.
template <class T, int Depth>
struct HeldOperand {
  Fragment steps[Depth / 16];

  __device__ __forceinline__ void round(const GroupSums<Depth>& sums) {
    unrolled<Depth / 16>([&](int step) {
      Rounded<T, GroupSums<Depth>>{sums}.template load<Side::a>(steps[step], 0, 16 * step);
    });
  }

  // Writes this warp's rows. Before a product reads them: hw::fence_async_proxy(), then a barrier.
  template <class Tile>
  __device__ __forceinline__ void store(Tile& tile, unsigned first_row,
                                        unsigned first_column = 0) const {
    unrolled<Depth / 4>([&](unsigned word) {
      const Corner corner{first_row + word % 2 * 8, first_column + word / 2 * 8};
      hw::store(tile.at(corner, GroupSums<Depth>::row(0), GroupSums<Depth>::column(0)),
                steps[word / 4][word % 4]);
    });
  }
};

// wgmma's description of an operand from `depth` on, a multiple of 16. Its outer axis starts at a
// multiple of 8 rows, or of 64 columns.
template <class Tile, bool Transposed>
__device__ __forceinline__ uint64_t descriptor(const TileOperand<Tile, Transposed>& operand,
                                               int depth) {
  static_assert(Tile::kBlockColumns == 64);
  // Addresses and strides count 16 bytes.
  constexpr unsigned kRow = 8;
  constexpr unsigned kBlock = Tile::kRows * kRow;
  constexpr unsigned kLeadingStride = Transposed ? kBlock : 1;
  constexpr unsigned kSwizzle128 = 1;

  const unsigned row = Transposed ? operand.first_depth + depth : operand.first_outer;
  const unsigned column = Transposed ? operand.first_outer : operand.first_depth + depth;
  const unsigned tile = hw::shared_address(&operand.tile) / 16 % (1 << 14);
  const unsigned start = tile + column / 64 * kBlock + row * kRow + column % 64 / 8;
  return uint64_t{kSwizzle128 << 30 | 8 * kRow} << 32 | (start + (kLeadingStride << 16));
}

template <int Columns>
__device__ __forceinline__ void pin(GroupSums<Columns>& sums) {
  unrolled<GroupSums<Columns>::kHeld>([&](int i) { hw::pin(sums[i]); });
}

enum class Into : bool { overwrite, add };

// Starts sums = a bᵀ or sums += a bᵀ, as one group. Until `finish_products`, nothing but another
// product of the same shape may touch `sums`, and the operands must stay as they are.
template <int Depth, int Columns, class A, bool TransposedA, class B, bool TransposedB>
__device__ __forceinline__ void start_product(GroupSums<Columns>& sums, Into into,
                                              const TileOperand<A, TransposedA>& a,
                                              const TileOperand<B, TransposedB>& b) {
  pin(sums);
  hw::fence_products();
  unrolled<Depth / 16>([&](int step) {
    hw::wgmma<typename B::Element, Columns, TransposedA, TransposedB>(
        sums.pairs, descriptor(a, 16 * step), descriptor(b, 16 * step),
        into == Into::add || step > 0);
  });
  hw::commit_products();
}

template <int Depth, int Columns, class T, class B, bool TransposedB>
__device__ __forceinline__ void start_product(GroupSums<Columns>& sums, Into into,
                                              HeldOperand<T, Depth>& a,
                                              const TileOperand<B, TransposedB>& b) {
  pin(sums);
  unrolled<Depth / 4>([&](int word) { hw::pin(a.steps[word / 4][word % 4]); });
  hw::fence_products();
  unrolled<Depth / 16>([&](int step) {
    hw::wgmma<T, Columns, TransposedB>(sums.pairs, a.steps[step], descriptor(b, 16 * step),
                                       into == Into::add || step > 0);
  });
  hw::commit_products();
}

// Waits for all but the newest `Pending` groups, which frees `finished` for use.
template <int Pending, class... Sums>
__device__ __forceinline__ void finish_products(Sums&... finished) {
  hw::wait_for_products<Pending>();
  (pin(finished), ...);
}

}  // namespace amaxis::cuda
