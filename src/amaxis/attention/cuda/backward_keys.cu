// A block owns a tile of keys and streams the rows that see them. dK and dV stay in its registers.
// In fast mode it also adds each row tile's dQ to an FP32 workspace, in no fixed order.
#include "amaxis/attention/cuda/backward.h"

namespace amaxis::cuda {
namespace {

template <class Shape>
struct KeyGradients {
  using T = typename Shape::T;
  using W = typename Shape::W;
  static constexpr int kKeys = Shape::kOwned;
  static constexpr int kRows = Shape::kStreamed;

  struct Inputs {
    KeyTiles<T, W, kKeys> keys;
    RowTiles<T, W, kRows> rows[Shape::kStages];
    SharedTile<T, kRows, kKeys> weights;
    SharedTile<T, kRows, kKeys> dscores;
  };
  struct Shared {
    union {
      Inputs inputs;
      StagedTile<kKeys, W::kKey> results;
    };
    Assignment work;
    Span unmasked;  // the rows that see all the block's keys
  };

  BlockTile<kKeys, W::kKey, Shape::kWarps> dk;
  BlockTile<kKeys, W::kPositional, Shape::kWarps> dk_pos;
  BlockTile<kKeys, W::kLatent ? 0 : W::kValue, Shape::kWarps> dv;

  __device__ __forceinline__ void add(const Inputs& in, const RowTiles<T, W, kRows>& rows) {
    dk.template add_product<kRows>(columns_of(in.dscores), columns_of(rows.queries.q));
    if constexpr (W::kLatent) {
      dk.template add_product<kRows>(columns_of(in.weights), columns_of(rows.dout));
      dk_pos.template add_product<kRows>(columns_of(in.dscores), columns_of(rows.queries.q_pos));
    } else {
      dv.template add_product<kRows>(columns_of(in.weights), columns_of(rows.dout));
    }
  }

  static void run(Context& ctx, const flash::BackwardJob& job, const RowTerms* terms,
                  float* dq_sums);
};

// Some rows and columns of the FP32 workspace.
struct SumRows {
  float* data;
  int rows;
  int width;
  int stride;
};

// to += dscores k, a few columns at a time to spare registers.
template <int Warps, class Dscores, class Keys>
__device__ __forceinline__ void add_atomically(const Dscores& dscores, const Keys& k, SumRows to) {
  constexpr int kColumns = Keys::kColumns % 128 == 0 ? 128 : Keys::kColumns;
#pragma unroll 1
  for (int first = 0; first < Keys::kColumns; first += kColumns) {
    BlockTile<Dscores::kRows, kColumns, Warps> dq;
    dq.template add_product<Dscores::kColumns>(rows_of(dscores), columns_of(k).from(first));
    dq.for_each_pair([&](const float(&pair)[2], int row, int column) {
      if (row >= to.rows || first + column >= to.width) return;
      hw::atomic_add_pair(to.data + row * to.stride + first + column, pair[0], pair[1]);
    });
  }
}

template <class Shape, class Inputs>
__device__ __forceinline__ void add_query_gradients(const flash::Operands& in, const Inputs& inputs,
                                                    const TilePair& pair, float* dq_sums) {
  const int stride = in.q.width + in.q_pos.width;
  float* const sums = dq_sums + pair.segment.workspace_row(pair.rows.begin) * stride;
  add_atomically<Shape::kWarps>(inputs.dscores, inputs.keys.k,
                                {sums, pair.rows.size(), in.q.width, stride});
  if constexpr (Shape::W::kLatent) {
    add_atomically<Shape::kWarps>(inputs.dscores, inputs.keys.k_pos,
                                  {sums + in.q.width, pair.rows.size(), in.q_pos.width, stride});
  }
}

template <class Shape>
__device__ __forceinline__ void emit_gradients(const flash::BackwardJob& job,
                                               KeyGradients<Shape>& block, Span seen) {
  const flash::Share own = flash::key_share(job.in.layout, blockIdx.x, Shape::kOwned);
  const OwnKeys keys{own.segment, own.span, seen};
  const auto emit_gradient = [&](auto& sums, const Heads& to, float scale) {
    emit_sums(sums, to, keys.all.size(), [&](int row) { return keys.target(to, row, scale); });
  };
  emit_gradient(block.dk, job.gradients.k, final_scale<typename Shape::W>(job.in));
  emit_gradient(block.dk_pos, job.gradients.k_pos, 1.0f);
  emit_gradient(block.dv, job.gradients.v, 1.0f);
}

// `keys` is not empty.
__device__ __forceinline__ Span rows_seeing_all(const Segment& segment, Span keys) {
  const auto has_last = [&](int row) { return segment.visible_keys(row).end >= keys.end; };
  const auto lacks_first = [&](int row) { return segment.visible_keys(row).begin > keys.begin; };
  return {first_where(segment.rows().end, has_last), first_where(segment.rows().end, lacks_first)};
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    key_gradients_kernel(flash::BackwardJob job, const RowTerms* terms, float* dq_sums) {
  using Block = KeyGradients<Shape>;
  const flash::Operands& in = job.in;
  auto& inputs = shared_as<typename Block::Shared>().inputs;
  Assignment& work = shared_as<typename Block::Shared>().work;
  Span& unmasked = shared_as<typename Block::Shared>().unmasked;
  const auto [segment, own_keys] = flash::key_share(in.layout, blockIdx.x, Block::kKeys);
  if (own_keys.empty()) return;
  const Span seen = own_keys & segment.seen_keys();
  if (threadIdx.x == 0 && !seen.empty()) unmasked = rows_seeing_all(segment, seen);
  work.publish(segment, segment.rows_seeing(seen), seen);
  if (!seen.empty()) inputs.keys.template start_loading<Shape::kThreads>(in, segment, seen);

  const auto pair = [&](int tile) {
    return TilePair{work.segment(in), work.rows.tile(tile, Block::kRows), work.keys};
  };
  const auto start = [&](int tile, int stage) {
    inputs.rows[stage].template start_loading<Shape::kThreads>(job, pair(tile).segment,
                                                               pair(tile).rows);
  };
  Block block;
  pipeline<Shape::kStages>(work.rows.tiles(Block::kRows), start, [&](int tile, int stage) {
    const TilePair tiles = pair(tile);
    const bool all_visible = unmasked.contains(tiles.rows);
    Differentiated<Block::kRows, Block::kKeys, Shape::kWarps> found(
        in, terms, tiles, inputs.rows[stage], inputs.keys);
    found.clear_hidden(tiles, all_visible,
                       [&](int row) { return tiles.segment.visible_keys(tiles.rows.begin + row); });
    found.weights.store(inputs.weights);
    found.dscores.store(inputs.dscores);
    __syncthreads();
    block.add(inputs, inputs.rows[stage]);
    if (dq_sums != nullptr) add_query_gradients<Shape>(in, inputs, pair(tile), dq_sums);
  });
  emit_gradients(job, block, work.keys);
}

template <class Shape>
void KeyGradients<Shape>::run(Context& ctx, const flash::BackwardJob& job, const RowTerms* terms,
                              float* dq_sums) {
  launch(ctx, dq_sums != nullptr ? "attention_backward_mma" : "attention_dk_dv_mma",
         key_gradients_kernel<Shape>,
         {linear_grid(flash::key_shares(job.in.layout, kKeys)), Shape::kThreads, sizeof(Shared)},
         job, terms, dq_sums);
}

}  // namespace

void mma_key_gradients(Context& ctx, const flash::BackwardJob& job, HeadClass heads,
                       const RowTerms* terms, float* dq_sums) {
  launch_backward<KeyGradients>(ctx, job, heads, terms, dq_sums);
}

}  // namespace amaxis::cuda
