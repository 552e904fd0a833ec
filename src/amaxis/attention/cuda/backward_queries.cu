// A block owns a tile of rows and streams their keys, so dQ is summed in a fixed order.
#include "amaxis/attention/cuda/backward.h"

namespace amaxis::cuda {
namespace {

template <class Shape>
struct QueryGradients {
  using T = typename Shape::T;
  using W = typename Shape::W;
  static constexpr int kRows = Shape::kOwned;
  static constexpr int kKeys = Shape::kStreamed;

  struct Inputs {
    RowTiles<T, W, kRows> rows;
    KeyTiles<T, W, kKeys> keys[Shape::kStages];
    SharedTile<T, kRows, kKeys> dscores;
  };
  struct Shared {
    union {
      Inputs inputs;
      StagedTile<kRows, W::kKey> results;
    };
    Span visible[kRows];  // the keys that each row sees
  };

  BlockTile<kRows, W::kKey, Shape::kWarps> dq;
  BlockTile<kRows, W::kPositional, Shape::kWarps> dq_pos;

  __device__ __forceinline__ void add(const Inputs& in, const KeyTiles<T, W, kKeys>& keys) {
    dq.template add_product<kKeys>(rows_of(in.dscores), columns_of(keys.k));
    if constexpr (W::kLatent) {
      dq_pos.template add_product<kKeys>(rows_of(in.dscores), columns_of(keys.k_pos));
    }
  }

  static void run(Context& ctx, const flash::BackwardJob& job, const RowTerms* terms);
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    query_gradients_kernel(flash::BackwardJob job, const RowTerms* terms) {
  using Block = QueryGradients<Shape>;
  const flash::Operands& in = job.in;
  const flash::Share share = flash::row_share(in.layout, blockIdx.x, Block::kRows);
  const Segment& segment = share.segment;
  const Span rows = share.span;
  if (rows.empty()) return;
  const Span keys = segment.keys_seen_by_any(rows);

  auto& inputs = shared_as<typename Block::Shared>().inputs;
  Span* const visible = shared_as<typename Block::Shared>().visible;
  static_assert(Block::kRows <= Shape::kThreads);
  const int own_row = static_cast<int>(threadIdx.x);
  if (own_row < rows.size()) visible[own_row] = segment.visible_keys(rows.begin + own_row);
  const Span unmasked = segment.keys_seen_by_all(rows);
  inputs.rows.template start_loading<Shape::kThreads>(job, segment, rows);
  Block block;
  const auto start = [&](int tile, int stage) {
    inputs.keys[stage].template start_loading<Shape::kThreads>(in, segment,
                                                               keys.tile(tile, Block::kKeys));
  };
  pipeline<Shape::kStages>(keys.tiles(Block::kKeys), start, [&](int tile, int stage) {
    const TilePair pair{segment, rows, keys.tile(tile, Block::kKeys)};
    Differentiated<Block::kRows, Block::kKeys, Shape::kWarps> found(in, terms, pair, inputs.rows,
                                                                    inputs.keys[stage]);
    found.clear_hidden(pair, unmasked.contains(pair.keys), [&](int row) { return visible[row]; });
    found.dscores.store(inputs.dscores);
    __syncthreads();
    block.add(inputs, inputs.keys[stage]);
  });

  const auto emit_gradient = [&](auto& sums, const Heads& to) {
    emit_sums(sums, to, rows.size(), [&](int row) {
      const bool blind = segment.visible_keys(rows.begin + row).empty();
      return RowTarget{to.destination(segment.row_place(rows.begin + row)),
                       blind ? 0.0f : final_scale<typename Shape::W>(in)};
    });
  };
  emit_gradient(block.dq, job.gradients.q);
  emit_gradient(block.dq_pos, job.gradients.q_pos);
}

template <class Shape>
void QueryGradients<Shape>::run(Context& ctx, const flash::BackwardJob& job,
                                const RowTerms* terms) {
  launch(ctx, "attention_dq_mma", query_gradients_kernel<Shape>,
         {linear_grid(flash::row_shares(job.in.layout, kRows)), Shape::kThreads, sizeof(Shared)},
         job, terms);
}

}  // namespace

void mma_query_gradients(Context& ctx, const flash::BackwardJob& job, HeadClass heads,
                         const RowTerms* terms) {
  launch_backward<QueryGradients>(ctx, job, heads, terms);
}

}  // namespace amaxis::cuda
