// A block owns 128 keys, 64 for each consumer, and the producer streams the rows that see them. The
// maths is that of backward.h, transposed: with keys as the rows of every product, Pᵀ and dSᵀ feed
// dV and dK straight from registers. Only dQ, a sum over both consumers' keys, takes dS through
// shared memory.
#include "amaxis/attention/cuda/hopper_block.h"

namespace amaxis::cuda {
namespace {

template <class Element, int Width, bool WithQueries>
struct BackwardShape {
  using T = Element;
  static constexpr int kWidth = Width;
  static constexpr bool kWithQueries = WithQueries;
  static constexpr int kKeys = kConsumers * kGroupRows;
  // So many that a tile's dQ is two squares of 64, one for each consumer.
  static constexpr int kRows = kConsumers * kGroupRows * 64 / Width;

  struct alignas(1024) RowStage {
    SharedTile<T, kRows, Width> q;
    SharedTile<T, kRows, Width> dout;
    float lse[kRows];
    float delta[kRows];
  };
  struct Inputs {
    SharedTile<T, kKeys, Width> k;
    SharedTile<T, kKeys, Width> v;
    // Two, so that one barrier a tile keeps a consumer from overwriting what the other reads.
    SharedTile<T, kKeys, kRows> dscores[2];
    RowStage rows[kHopperStages];
  };
  struct Results {
    StagedTile<kKeys, Width> dk;
    StagedTile<kKeys, Width> dv;
  };
  struct Shared {
    union {
      Inputs inputs;
      Results results;
    };
    Ring<1> key_ring;
    Ring<kHopperStages> row_ring;
    Assignment work;  // its keys are those of `own_keys` that any row sees
    Span own_keys;
    Span seen_by[kKeys];  // the rows that see each of the work's keys; none for padding

    __device__ __forceinline__ int row_tiles() const { return work.rows.tiles(kRows); }
    __device__ __forceinline__ Span row_tile(int tile) const { return work.rows.tile(tile, kRows); }
  };
};

struct BackwardArguments {
  BackwardMaps maps;
  flash::BackwardJob job;
  LongestFirst order;
  const RowTerms* terms;
  float* dq_sums;
};

template <class Shape>
__device__ __forceinline__ void produce_inputs(const BackwardArguments& args,
                                               typename Shape::Shared& shared) {
  const flash::Operands& in = args.job.in;
  const Assignment& work = shared.work;
  if (work.rows.empty()) return;
  shared.key_ring.fill(0, [&](int, hw::Barrier& landed) {
    const Delivery delivery{work.segment(in), work.keys, landed};
    delivery.keys(shared.inputs.k, in.k, args.maps.k);
    delivery.keys(shared.inputs.v, in.v, args.maps.v);
  });
  for (int tile = 0; tile < shared.row_tiles(); ++tile) {
    const Span rows = shared.row_tile(tile);
    const int own_row = min(rows.begin + producer_thread(), rows.end - 1);
    const RowTerms own_terms = args.terms[work.segment(in).workspace_row(own_row)];
    shared.row_ring.fill(tile, [&](int stage, hw::Barrier& landed) {
      auto& tiles = shared.inputs.rows[stage];
      if (producer_thread() < Shape::kRows) {
        tiles.lse[producer_thread()] = own_terms.lse;
        tiles.delta[producer_thread()] = own_terms.delta;
      }
      const Delivery delivery{work.segment(in), rows, landed};
      delivery.rows(tiles.q, in.q, args.maps.q);
      delivery.rows(tiles.dout, args.job.dout, args.maps.dout);
    });
  }
}

template <class Shape>
class BackwardConsumer {
  using Shared = typename Shape::Shared;
  using RowStage = typename Shape::RowStage;
  // A tile's rows are taken 64 at a time; the scores of more would not fit the registers.
  static constexpr int kParts = Shape::kRows / 64;
  using Scores = GroupSums<64>;  // [keys, rows]
  using Held = HeldOperand<typename Shape::T, 64>;

 public:
  __device__ __forceinline__ BackwardConsumer(const BackwardArguments& args, Shared& shared,
                                              int group)
      : args_(args), shared_(shared), group_(group) {}

  __device__ __forceinline__ void add_rows(int tile) {
    const RowStage& rows = shared_.inputs.rows[shared_.row_ring.acquire(tile)];
    GroupSums<64> dq;
    unrolled<kParts>([&](int part) {
      const int first = 64 * part;
      Held weights;
      Held dscores;
      differentiate(rows, first, shared_.row_tile(tile).tile(part, 64), weights, dscores);
      start_product(dv_, Into::add, weights, columns_of(rows.dout).from(0, first));
      if constexpr (Shape::kWithQueries) {
        dscores.store(shared_.inputs.dscores[tile % 2], first_warp_key(), first);
        if (part == kParts - 1) start_query_gradients(dq, tile);
      }
      start_product(dk_, Into::add, dscores, columns_of(rows.q).from(0, first));
    });
    if constexpr (Shape::kWithQueries) {
      finish_products<1>(dq);
      add_atomically(dq, shared_.row_tile(tile));
    }
    finish_products<0>(dk_, dv_);
    shared_.row_ring.release(tile);
  }

  __device__ __forceinline__ void stage_results() {
    dk_.store(shared_.results.dk, first_warp_key(), 0);
    dv_.store(shared_.results.dv, first_warp_key(), 0);
  }

 private:
  __device__ __forceinline__ static int first_warp_key() { return 16 * warp_index(); }

  // For `span`, from row `first` of the tile on. The exponentials run during the second product.
  __device__ __forceinline__ void differentiate(const RowStage& rows, int first, Span span,
                                                Held& held_weights, Held& held_dscores) const {
    const auto own = [&](const auto& keys) { return rows_of(keys).from(group_ * kGroupRows); };
    Scores weights;
    Scores dscores;
    start_product<Shape::kWidth>(weights, Into::overwrite, own(shared_.inputs.k),
                                 rows_of(rows.q).from(first));
    start_product<Shape::kWidth>(dscores, Into::overwrite, own(shared_.inputs.v),
                                 rows_of(rows.dout).from(first));

    finish_products<1>(weights);
    const float scale = args_.job.in.scale * flash::kLog2E;
    unrolled<Scores::kHeld>([&](int i) {
      weights[i] = hw::exp2(__fmaf_rn(weights[i], scale, -rows.lse[first + Scores::column_of(i)]));
    });
    clear_hidden(weights, span);

    finish_products<0>(dscores);
    unrolled<Scores::kHeld>([&](int i) {
      dscores[i] = weights[i] * (dscores[i] - rows.delta[first + Scores::column_of(i)]);
    });
    held_weights.round(weights);
    held_dscores.round(dscores);
  }

  __device__ __forceinline__ void clear_hidden(Scores& weights, Span span) const {
    const Span* seen_by = shared_.seen_by + first_warp_key();
    if (span.size() == 64 && (seen_by[0] & seen_by[15]).contains(span)) return;
    unrolled<Scores::kHeldRows>([&](int held) {
      const Span visible = seen_by[Scores::row(held)].counted_from(span.begin);
      weights.for_each_in_row(
          held, [&](float& weight, int row) { weight = visible.contains(row) ? weight : 0.0f; });
    });
  }

  // Where this consumer's square lies in the tile's dQ.
  __device__ __forceinline__ int square_row() const { return Shape::kRows > 64 ? 64 * group_ : 0; }
  __device__ __forceinline__ int square_column() const { return 64 * group_ - square_row(); }

  __device__ __forceinline__ void start_query_gradients(GroupSums<64>& dq, int tile) const {
    const auto& dscores = shared_.inputs.dscores[tile % 2];
    hw::fence_async_proxy();
    sync_consumers();
    start_product<Shape::kKeys>(dq, Into::overwrite, columns_of(dscores).from(square_row()),
                                columns_of(shared_.inputs.k).from(square_column()));
  }

  __device__ __forceinline__ void add_atomically(GroupSums<64>& dq, Span span) const {
    const flash::Operands& in = args_.job.in;
    const int first_row = span.begin + square_row() + first_group_row();
    const std::int64_t workspace_row = shared_.work.segment(in).workspace_row(first_row);
    float* const sums = args_.dq_sums + workspace_row * in.q.width + square_column();
    const auto add = [&](const float(&pair)[2], int row, int column) {
      hw::atomic_add_pair(sums + row * in.q.width + column, pair[0], pair[1]);
    };
    if (first_row + 16 <= span.end && in.q.width == Shape::kWidth) return dq.for_each_pair(add);
    dq.for_each_pair([&](const float(&pair)[2], int row, int column) {
      if (first_row + row < span.end && square_column() + column < in.q.width)
        add(pair, row, column);
    });
  }

  const BackwardArguments& args_;
  Shared& shared_;
  int group_;
  GroupSums<Shape::kWidth> dk_;
  GroupSums<Shape::kWidth> dv_;
};

// False if the block has nothing to do.
template <class Shape>
__device__ __forceinline__ bool assign(const BackwardArguments& args,
                                       typename Shape::Shared& shared) {
  const auto [segment, own_keys] =
      flash::key_share(args.job.in.layout, args.order.share(blockIdx.x), Shape::kKeys);
  if (own_keys.empty()) return false;
  const Span seen = own_keys & segment.seen_keys();
  if (const int thread = threadIdx.x; thread < Shape::kKeys) {
    shared.seen_by[thread] = segment.rows_seeing(seen.tile(thread, 1));
  }
  if (threadIdx.x == 0) {
    shared.own_keys = own_keys;
    shared.key_ring.initialize(kGroupWarps, kConsumerWarps);
    shared.row_ring.initialize(kGroupWarps, kConsumerWarps);
  }
  shared.work.publish(segment, segment.rows_seeing(seen), seen);
  return true;
}

template <class Shared>
__device__ __forceinline__ void deliver(const flash::BackwardJob& job, const Shared& shared) {
  const OwnKeys keys{shared.work.segment(job.in), shared.own_keys, shared.work.keys};
  const auto emit_gradient = [&](const auto& staged, const Heads& to, float scale) {
    if (!to) return;
    const auto target_of = [&](int row) { return keys.target(to, row, scale); };
    emit_rows(staged, keys.all.size(), to.width, target_of, kConsumerThreads);
  };
  emit_gradient(shared.results.dk, job.gradients.k, job.in.scale);
  emit_gradient(shared.results.dv, job.gradients.v, 1.0f);
}

template <class Shape>
__device__ __forceinline__ void run_backward_block(const BackwardArguments& args) {
  auto& shared = aligned_shared_as<typename Shape::Shared>();
  if (!assign<Shape>(args, shared)) return;
  const auto consume = [&](int group) {
    BackwardConsumer<Shape> consumer(args, shared, group);
    const int tiles = shared.row_tiles();
    if (tiles > 0) shared.key_ring.acquire(0);
    for (int tile = 0; tile < tiles; ++tile) {
      consumer.add_rows(tile);
    }
    stage_over_inputs(consumer);
    deliver(args.job, shared);
  };
  take_roles([&] { produce_inputs<Shape>(args, shared); }, consume);
}

template <class Shape>
__global__ void __launch_bounds__(kHopperThreads, 1)
    hopper_key_gradients_kernel(const __grid_constant__ BackwardArguments args) {
  if constexpr (hw::kTargetIsHopper) {
    run_backward_block<Shape>(args);
  } else {
    hw::trap();
  }
}

template <class Shape>
void launch_backward(Context& ctx, const flash::BackwardJob& job, const RowTerms* terms,
                     float* dq_sums) {
  const flash::Operands& in = job.in;
  const std::int64_t shares = flash::key_shares(in.layout, Shape::kKeys);
  const unsigned blocks = linear_grid(shares);
  // q, dout and the FP32 dQ
  const std::int64_t row_bytes = in.layout.longest_segment() * (6 * in.q.width + 2 * in.v.width);
  launch(ctx, Shape::kWithQueries ? "attention_backward_hopper" : "attention_dk_dv_hopper",
         hopper_key_gradients_kernel<Shape>,
         {blocks, kHopperThreads, sizeof(typename Shape::Shared)},
         {.maps = map_backward(job, Shape::kRows, Shape::kKeys),
          .job = job,
          .order = LongestFirst(in.layout, in.layout.keys, shares, row_bytes),
          .terms = terms,
          .dq_sums = dq_sums});
}

template <class T, int Width>
auto launcher(bool with_queries) {
  return with_queries ? launch_backward<BackwardShape<T, Width, true>>
                      : launch_backward<BackwardShape<T, Width, false>>;
}

}  // namespace

void hopper_key_gradients(Context& ctx, const flash::BackwardJob& job, HeadClass heads,
                          const RowTerms* terms, float* dq_sums) {
  with_half_type(job.in.q.dtype, [&]<class T>(T) {
    const auto choose = heads == HeadClass::d64 ? launcher<T, 64> : launcher<T, 128>;
    choose(dq_sums != nullptr)(ctx, job, terms, dq_sums);
  });
}

}  // namespace amaxis::cuda
