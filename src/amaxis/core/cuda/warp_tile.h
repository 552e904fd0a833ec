// Matrix products on tensor cores: FP32 sums in registers, operands from shared tiles or registers.
// An operand is indexed (outer, depth), and depth is the axis that is summed over.
#pragma once

#include "amaxis/core/cuda/hw/mma.h"
#include "amaxis/core/cuda/reduce.h"
#include "amaxis/core/cuda/rows.h"
#include "amaxis/core/cuda/shared_tile.h"

namespace amaxis::cuda {

// A warp's [Rows, Columns]. A lane holds one row in 8, and in it one pair of columns in 4.
template <int Rows, int Columns>
struct WarpTile {
  static constexpr int kHeldRows = Rows / 8;
  static constexpr int kHeldPairs = Columns / 8;
  static_assert(Rows % 16 == 0 && Columns % 16 == 0);

  float pairs[kHeldRows][kHeldPairs][2] = {};

  __device__ __forceinline__ static int row(int held) { return 8 * held + lane_index() / 4; }
  __device__ __forceinline__ static int column(int held) { return 8 * held + lane_index() % 4 * 2; }

  // The lane's elements by one index, for loops over several tiles at once.
  static constexpr int kHeld = kHeldRows * kHeldPairs * 2;
  __device__ __forceinline__ static int held_row(int i) { return i / 2 / kHeldPairs; }
  __device__ __forceinline__ static int row_of(int i) { return row(held_row(i)); }
  __device__ __forceinline__ static int column_of(int i) {
    return column(i / 2 % kHeldPairs) + i % 2;
  }
  __device__ __forceinline__ float& operator[](int i) {
    return pairs[held_row(i)][i / 2 % kHeldPairs][i % 2];
  }
  __device__ __forceinline__ float operator[](int i) const {
    return pairs[held_row(i)][i / 2 % kHeldPairs][i % 2];
  }

  // Calls visit(value, column) for the lane's elements of one held row.
  template <class Visit>
  __device__ __forceinline__ void for_each_in_row(int held, Visit visit) {
    unrolled<kHeldPairs>([&](int pair) {
      visit(pairs[held][pair][0], column(pair));
      visit(pairs[held][pair][1], column(pair) + 1);
    });
  }

  // Calls visit(pair, row, column).
  template <class Visit>
  __device__ __forceinline__ void for_each_pair(Visit visit) {
    unrolled<kHeldRows>([&](int held) {
      unrolled<kHeldPairs>([&](int pair) { visit(pairs[held][pair], row(held), column(pair)); });
    });
  }

  template <class Tile>
  __device__ __forceinline__ void store(Tile& tile, unsigned first_row, unsigned first_column) {
    unrolled<kHeldRows>([&](int held) {
      unrolled<kHeldPairs>([&](int pair) {
        tile.store_pair({first_row + 8 * held, first_column + 8 * pair}, row(0), column(0),
                        pairs[held][pair]);
      });
    });
  }
};

// Combines the values of the four lanes that share a row.
template <class Combine>
__device__ __forceinline__ float row_reduce(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(kFullWarp, value, 1));
  return combine(value, __shfl_xor_sync(kFullWarp, value, 2));
}

// 16 × 16 elements of an operand, as four 8 × 8 matrices. The two sides order them differently.
using Fragment = uint32_t[4];
enum class Side : bool { a, b };

// An operand in a shared tile, from (outer, depth) on. Its outer axis runs along the tile's rows,
// or along its columns if `Transposed`.
template <class Tile, bool Transposed>
struct TileOperand {
  const Tile& tile;
  int first_outer = 0;
  int first_depth = 0;

  __device__ __forceinline__ TileOperand from(int outer, int depth = 0) const {
    return {tile, first_outer + outer, first_depth + depth};
  }

  template <Side Which>
  __device__ __forceinline__ void load(Fragment& fragment, int outer, int depth) const {
    const unsigned matrix = lane_index() / 8;
    const unsigned line = lane_index() % 8;
    const unsigned own_outer = 8 * (Which == Side::a ? matrix % 2 : matrix / 2);
    const unsigned own_depth = 8 * (Which == Side::a ? matrix / 2 : matrix % 2);
    const unsigned corner_outer = first_outer + outer;
    const unsigned corner_depth = first_depth + depth;
    if constexpr (Transposed) {
      hw::load_matrices_transposed(
          fragment, tile.at({corner_depth, corner_outer}, own_depth + line, own_outer));
    } else {
      hw::load_matrices(fragment,
                        tile.at({corner_outer, corner_depth}, own_outer + line, own_depth));
    }
  }
};

template <class Tile>
__device__ __forceinline__ TileOperand<Tile, false> rows_of(const Tile& tile) {
  return {tile};
}

template <class Tile>
__device__ __forceinline__ TileOperand<Tile, true> columns_of(const Tile& tile) {
  return {tile};
}

// An operand's first 16 rows, widened into sums to add to.
template <class T, class Sums, class Operand>
__device__ __forceinline__ Sums load_sums(const Operand& operand) {
  static_assert(Sums::kHeldRows == 2);
  Sums sums;
  unrolled<Sums::kHeldPairs / 2>([&](int step) {
    Fragment fragment;
    operand.template load<Side::a>(fragment, 0, 16 * step);
    unrolled<4>([&](int matrix) {
      unpack_word<T>(fragment[matrix], sums.pairs[matrix % 2][2 * step + matrix / 2]);
    });
  });
  return sums;
}

// A warp's own sums, rounded to T, as the first operand of its next product.
template <class T, class Sums>
struct Rounded {
  const Sums& sums;

  template <Side Which>
  __device__ __forceinline__ void load(Fragment& fragment, int outer, int depth) const {
    static_assert(Which == Side::a);
    unrolled<4>([&](int matrix) {
      fragment[matrix] = pack_word<T>(sums.pairs[outer / 8 + matrix % 2][depth / 8 + matrix / 2]);
    });
  }
};

template <int Depth, int Rows, int Columns, class A, class Tile, bool Transposed>
__device__ __forceinline__ void multiply_add_unrolled(WarpTile<Rows, Columns>& sums, const A& a,
                                                      const TileOperand<Tile, Transposed>& b) {
  using T = typename Tile::Element;
  unrolled<Depth / 16>([&](int step) {
    Fragment left[Rows / 16];
    unrolled<Rows / 16>([&](int m) { a.template load<Side::a>(left[m], 16 * m, 16 * step); });
    unrolled<Columns / 16>([&](int n) {
      Fragment right;
      b.template load<Side::b>(right, 16 * n, 16 * step);
      unrolled<Rows / 16>([&](int m) {
        auto& upper = sums.pairs[2 * m];
        auto& lower = sums.pairs[2 * m + 1];
        hw::mma<T>(upper[2 * n], lower[2 * n], left[m], right[0], right[1]);
        hw::mma<T>(upper[2 * n + 1], lower[2 * n + 1], left[m], right[2], right[3]);
      });
    });
  });
}

// sums += a bᵀ. A deep product stays a loop, or its loads would be hoisted until registers spill.
template <int Depth, class Sums, class A, class B>
__device__ __forceinline__ void multiply_add(Sums& sums, const A& a, const B& b) {
  if constexpr (Depth <= 192) {
    multiply_add_unrolled<Depth>(sums, a, b);
  } else {
#pragma unroll 1
    for (int depth = 0; depth < Depth; depth += 128) {
      multiply_add_unrolled<128>(sums, a.from(0, depth), b.from(0, depth));
    }
  }
}

struct WarpGrid {
  int down = 1;
  int across = 1;
};

// As many warps as the tile can use, in the arrangement that loads the fewest fragments.
__host__ __device__ constexpr WarpGrid arrange_warps(int rows, int columns, int warps) {
  WarpGrid best;
  const auto loads = [=](WarpGrid grid) { return rows / grid.down + columns / grid.across; };
  for (int down = 1; down <= warps; down *= 2) {
    for (int across = 1; down * across <= warps; across *= 2) {
      const bool fits = rows % (16 * down) == 0 && columns % (16 * across) == 0;
      if (fits && loads({down, across}) <= loads(best)) best = {down, across};
    }
  }
  return best;
}

// A block's [Rows, Columns], divided among its warps. A small tile leaves some of them idle.
template <int Rows, int Columns, int Warps>
struct BlockTile {
  static constexpr int kDown = arrange_warps(Rows, Columns, Warps).down;
  static constexpr int kAcross = arrange_warps(Rows, Columns, Warps).across;
  using Share = WarpTile<Rows / kDown, Columns / kAcross>;

  Share share;

  __device__ __forceinline__ static bool is_active() {
    return kDown * kAcross == Warps || warp_index() < kDown * kAcross;
  }
  __device__ __forceinline__ static int first_row() {
    return warp_index() % kDown * (Rows / kDown);
  }
  __device__ __forceinline__ static int first_column() {
    return warp_index() / kDown * (Columns / kAcross);
  }

  // *this += a bᵀ
  template <int Depth, class A, class B>
  __device__ __forceinline__ void add_product(const A& a, const B& b) {
    if (is_active()) multiply_add<Depth>(share, a.from(first_row()), b.from(first_column()));
  }

  // Calls visit(pair, row, column).
  template <class Visit>
  __device__ __forceinline__ void for_each_pair(Visit visit) {
    if (!is_active()) return;
    share.for_each_pair([&](float(&pair)[2], int row, int column) {
      visit(pair, first_row() + row, first_column() + column);
    });
  }

  template <class Tile>
  __device__ __forceinline__ void store(Tile& tile) {
    if (is_active()) share.store(tile, first_row(), first_column());
  }
};

// A part that some shapes of a kernel lack.
template <int Rows, int Warps>
struct BlockTile<Rows, 0, Warps> {};

}  // namespace amaxis::cuda
