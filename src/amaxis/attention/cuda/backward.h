// What the two tensor-core backward kernels share. For a tile of rows and a tile of keys:
//   P = 2^(logits - lse)    dS = P * (dout vᵀ - delta), times the slope of a soft cap
//   dV += Pᵀ dout           dK += scale dSᵀ q           dQ += scale dS k
// P and dS pass through shared memory, so that each product has its own best division among warps.
#pragma once

#include "amaxis/attention/cuda/score_transform.h"
#include "amaxis/attention/cuda/tiles.h"

namespace amaxis::cuda {

// A block owns `Owned` keys or rows, and streams tiles of `Streamed` of the others.
template <class Element, class HeadWidths, int Owned, int Streamed, int Warps, int Stages>
struct BackwardShape {
  using T = Element;
  using W = HeadWidths;
  static constexpr int kOwned = Owned;
  static constexpr int kStreamed = Streamed;
  static constexpr int kWarps = Warps;
  static constexpr int kThreads = Warps * kWarpSize;
  static constexpr int kStages = Stages;
};

template <class Kernel, class Smaller = void>
void launch_if_it_fits(Context& ctx, const auto&... arguments) {
  if constexpr (!std::is_void_v<Smaller>) {
    if (sizeof(typename Kernel::Shared) > static_cast<size_t>(shared_bytes_per_block(ctx))) {
      return Smaller::run(ctx, arguments...);
    }
  }
  Kernel::run(ctx, arguments...);
}

// Capped calls are rare, so they get three shapes, which all cards have room for.
template <template <class> class Kernel, class T, class... Rest>
void launch_capped_backward(Context& ctx, const flash::BackwardJob& job, HeadClass heads,
                            const Rest&... rest) {
  if (heads == HeadClass::latent) {
    return Kernel<BackwardShape<T, WithCap<Latent>, 16, 32, 4, 1>>::run(ctx, job, rest...);
  }
  if (heads == HeadClass::d64 || heads == HeadClass::d128) {
    return Kernel<BackwardShape<T, WithCap<D128>, 64, 32, 8, 2>>::run(ctx, job, rest...);
  }
  Kernel<BackwardShape<T, WithCap<D256>, 32, 32, 4, 1>>::run(ctx, job, rest...);
}

// Calls Kernel<Shape>::run with the largest shape for these heads that the card has room for. The
// smaller of each pair fits in 99 KiB.
template <template <class> class Kernel, class... Rest>
void launch_backward(Context& ctx, const flash::BackwardJob& job, HeadClass heads,
                     const Rest&... rest) {
  with_half_type(job.in.q.dtype, [&]<class T>(T) {
    if (job.in.softcap) return launch_capped_backward<Kernel, T>(ctx, job, heads, rest...);
    switch (heads) {
      case HeadClass::d64:
        return launch_if_it_fits<Kernel<BackwardShape<T, D64, 128, 64, 8, 2>>>(ctx, job, rest...);
      case HeadClass::d128:
        return launch_if_it_fits<Kernel<BackwardShape<T, D128, 128, 64, 8, 2>>,
                                 Kernel<BackwardShape<T, D128, 64, 32, 8, 2>>>(ctx, job, rest...);
      case HeadClass::d192_v128:
        return launch_if_it_fits<Kernel<BackwardShape<T, D192V128, 64, 32, 8, 2>>>(ctx, job,
                                                                                   rest...);
      case HeadClass::d256:
        return launch_if_it_fits<Kernel<BackwardShape<T, D256, 64, 32, 8, 2>>,
                                 Kernel<BackwardShape<T, D256, 32, 32, 4, 1>>>(ctx, job, rest...);
      default:
        return launch_if_it_fits<Kernel<BackwardShape<T, Latent, 64, 32, 8, 1>>,
                                 Kernel<BackwardShape<T, Latent, 16, 32, 4, 1>>>(ctx, job, rest...);
    }
  });
}

template <class T, class W, int Rows>
struct RowTiles {
  QueryTiles<T, W, Rows> queries;
  SharedTile<T, Rows, W::kValue> dout;

  template <int Threads>
  __device__ __forceinline__ void start_loading(const flash::BackwardJob& job,
                                                const Segment& segment, Span rows) {
    queries.template start_loading<Threads>(job.in, segment, rows,
                                            [&](auto copy) { copy(dout, job.dout); });
  }
};

// The scale is left out of dS, which FP16 could flush, and applied to the finished sums. MLA cannot
// wait, because it adds dK to dV.
template <class W>
__device__ __forceinline__ float final_scale(const flash::Operands& in) {
  return W::kLatent ? 1.0f : in.scale;
}

struct TilePair {
  Segment segment;
  Span rows;
  Span keys;
};

// P and dS of one pair of tiles.
template <int Rows, int Keys, int Warps>
struct Differentiated {
  using Tile = BlockTile<Rows, Keys, Warps>;
  using Share = typename Tile::Share;

  Tile weights;
  Tile dscores;

  template <class T, class W>
  __device__ __forceinline__ Differentiated(const flash::Operands& in, const RowTerms* terms,
                                            const TilePair& pair, const RowTiles<T, W, Rows>& rows,
                                            const KeyTiles<T, W, Keys>& keys) {
    if (!Tile::is_active()) return;
    RowTerms own_terms[Share::kHeldRows];  // read first: the products hide the wait
    unrolled<Share::kHeldRows>([&](int held) {
      const int row = min(pair.rows.begin + row_of(held), pair.rows.end - 1);
      own_terms[held] = terms[pair.segment.workspace_row(row)];
    });
    weights.template add_product<W::kKey>(rows_of(rows.queries.q), rows_of(keys.k));
    if constexpr (W::kLatent) {
      weights.template add_product<W::kPositional>(rows_of(rows.queries.q_pos),
                                                   rows_of(keys.k_pos));
    }
    dscores.template add_product<W::kValue>(rows_of(rows.dout), rows_of(keys.values()));

    unrolled<Share::kHeldRows>([&](int held) {
      differentiate_row(held, own_terms[held], ScoreTransform<W::kCapped>(in),
                        W::kLatent ? in.scale : 1.0f);
    });
  }

  // Puts zeros for hidden pairs and padding. `all_visible` comes from a span that the block finds
  // once. visible_keys(row of the tile) is called only where there is something to clear.
  template <class VisibleKeys>
  __device__ __forceinline__ void clear_hidden(const TilePair& pair, bool all_visible,
                                               VisibleKeys visible_keys) {
    const bool whole = pair.rows.size() == Rows && pair.keys.size() == Keys;
    if (!Tile::is_active() || (whole && all_visible)) return;
    unrolled<Share::kHeldRows>([&](int held) {
      const int row = row_of(held);
      const Span seen = row < pair.rows.size() ? visible_keys(row) & pair.keys : Span{};
      const Span visible = seen.counted_from(pair.keys.begin + Tile::first_column());
      const auto clear = [&](float& value, int key) {
        value = visible.contains(key) ? value : 0.0f;
      };
      weights.share.for_each_in_row(held, clear);
      dscores.share.for_each_in_row(held, clear);
    });
  }

 private:
  __device__ __forceinline__ static int row_of(int held) {
    return Tile::first_row() + Share::row(held);
  }

  template <bool Capped>
  __device__ __forceinline__ void differentiate_row(int held, RowTerms terms,
                                                    ScoreTransform<Capped> transform,
                                                    float gradient_scale) {
    unrolled<2 * Share::kHeldPairs>([&](int i) {
      float& weight = weights.share.pairs[held][i / 2][i % 2];
      float& dscore = dscores.share.pairs[held][i / 2][i % 2];
      const float shaped = transform.shape(weight);
      weight = transform.weight(shaped, terms.lse);
      dscore = transform.backward(weight, shaped) * (dscore - terms.delta) * gradient_scale;
    });
  }
};

// Casts a block's sums into `to`, if that is wanted. All threads must call.
template <int Rows, int Columns, int Warps, class TargetOf>
__device__ __forceinline__ void emit_sums(BlockTile<Rows, Columns, Warps>& sums, const Heads& to,
                                          int rows, TargetOf target_of) {
  if constexpr (Columns > 0) {
    if (!to) return;
    auto& staged = shared_as<StagedTile<Rows, Columns>>();
    sums.store(staged);
    __syncthreads();
    emit_rows(staged, rows, to.width, target_of);
    __syncthreads();
  }
}

}  // namespace amaxis::cuda
