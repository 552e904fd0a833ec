// A block owns 128 rows, 64 for each consumer, and the producer streams their keys and values, so
// dQ is summed in a fixed order. The maths is that of backward.h.
#include "amaxis/attention/cuda/hopper_block.h"
#include "amaxis/attention/cuda/softmax.h"

namespace amaxis::cuda {
namespace {

constexpr int kRows = kConsumers * kGroupRows;
constexpr int kKeys = 64;
constexpr int kStages = 3;

template <class T, int Width>
struct QueryShared {
  struct Inputs {
    SharedTile<T, kRows, Width> q;
    SharedTile<T, kRows, Width> dout;
    SharedTile<T, kKeys, Width> k[kStages];
    SharedTile<T, kKeys, Width> v[kStages];
  };
  union {
    Inputs inputs;
    StagedTile<kRows, Width> dq;
  };
  Ring<1> row_ring;
  Ring<kStages> key_ring;
  RowAssignment<kRows, kKeys> work;
};

struct QueryArguments {
  BackwardMaps maps;
  flash::BackwardJob job;
  LongestFirst order;
  const RowTerms* terms;
};

template <class Shared>
__device__ __forceinline__ void produce_inputs(const QueryArguments& args, Shared& shared) {
  const flash::Operands& in = args.job.in;
  const auto& work = shared.work;
  if (work.keys.empty()) return;
  shared.row_ring.fill(0, [&](int, hw::Barrier& landed) {
    const Delivery delivery{work.segment(in), work.rows, landed};
    delivery.rows(shared.inputs.q, in.q, args.maps.q);
    delivery.rows(shared.inputs.dout, args.job.dout, args.maps.dout);
  });
  for (int tile = 0; tile < work.key_tiles(); ++tile) {
    shared.key_ring.fill(tile, [&](int stage, hw::Barrier& landed) {
      const Delivery delivery{work.segment(in), work.key_tile(tile), landed};
      delivery.keys(shared.inputs.k[stage], in.k, args.maps.k);
      delivery.keys(shared.inputs.v[stage], in.v, args.maps.v);
    });
  }
}

template <class T, int Width>
class QueryConsumer {
  using Shared = QueryShared<T, Width>;
  using Scores = GroupSums<kKeys>;

 public:
  __device__ __forceinline__ QueryConsumer(const QueryArguments& args, Shared& shared, int group)
      : shared_(shared), group_(group), scale_(args.job.in.scale * flash::kLog2E) {
    const Span rows = shared.work.rows;
    unrolled<Scores::kHeldRows>([&](int held) {
      const int row = min(rows.begin + 16 * warp_index() + Scores::row(held), rows.end - 1);
      terms_[held] = args.terms[shared.work.segment(args.job.in).workspace_row(row)];
    });
  }

  __device__ __forceinline__ void add_keys(int tile) {
    const int stage = shared_.key_ring.acquire(tile);
    HeldOperand<T, kKeys> dscores;
    differentiate(stage, shared_.work.key_tile(tile), dscores);
    start_product(dq_, Into::add, dscores, columns_of(shared_.inputs.k[stage]));
    finish_products<0>(dq_);
    shared_.key_ring.release(tile);
  }

  __device__ __forceinline__ void stage_results() { dq_.store(shared_.dq, 16 * warp_index(), 0); }

 private:
  __device__ __forceinline__ void differentiate(int stage, Span keys,
                                                HeldOperand<T, kKeys>& held_dscores) const {
    const auto& inputs = shared_.inputs;
    const auto own = [&](const auto& rows) { return rows_of(rows).from(group_ * kGroupRows); };
    Scores weights;
    Scores dscores;
    start_product<Width>(weights, Into::overwrite, own(inputs.q), rows_of(inputs.k[stage]));
    start_product<Width>(dscores, Into::overwrite, own(inputs.dout), rows_of(inputs.v[stage]));

    finish_products<1>(weights);
    mask_warp_rows(weights, shared_.work.visible + 16 * warp_index(), keys);
    unrolled<Scores::kHeld>([&](int i) {
      weights[i] = hw::exp2(__fmaf_rn(weights[i], scale_, -terms_[Scores::held_row(i)].lse));
    });

    finish_products<0>(dscores);
    unrolled<Scores::kHeld>(
        [&](int i) { dscores[i] = weights[i] * (dscores[i] - terms_[Scores::held_row(i)].delta); });
    held_dscores.round(dscores);
  }

  Shared& shared_;
  int group_;
  float scale_;
  RowTerms terms_[Scores::kHeldRows];
  GroupSums<Width> dq_;
};

template <class Shared>
__device__ __forceinline__ void deliver(const flash::BackwardJob& job, const Shared& shared) {
  const auto& work = shared.work;
  const Heads& to = job.gradients.q;
  const auto target_of = [&](int row) {
    return RowTarget{to.destination(work.segment(job.in).row_place(work.rows.begin + row)),
                     work.visible[row].empty() ? 0.0f : job.in.scale};
  };
  emit_rows(shared.dq, work.rows.size(), to.width, target_of, kConsumerThreads);
}

template <class T, int Width>
__device__ __forceinline__ void run_query_block(const QueryArguments& args) {
  auto& shared = aligned_shared_as<QueryShared<T, Width>>();
  if (threadIdx.x == 0) {
    shared.row_ring.initialize(kGroupWarps, kConsumerWarps);
    shared.key_ring.initialize(kGroupWarps, kConsumerWarps);
  }
  if (!shared.work.assign(args.job.in.layout, args.order.share(blockIdx.x), 1)) return;

  const auto consume = [&](int group) {
    QueryConsumer<T, Width> consumer(args, shared, group);
    const int tiles = shared.work.key_tiles();
    if (tiles > 0) shared.row_ring.acquire(0);
    for (int tile = 0; tile < tiles; ++tile) {
      consumer.add_keys(tile);
    }
    stage_over_inputs(consumer);
    deliver(args.job, shared);
  };
  take_roles([&] { produce_inputs(args, shared); }, consume);
}

template <class T, int Width>
__global__ void __launch_bounds__(kHopperThreads, 1)
    hopper_query_gradients_kernel(const __grid_constant__ QueryArguments args) {
  if constexpr (hw::kTargetIsHopper) {
    run_query_block<T, Width>(args);
  } else {
    hw::trap();
  }
}

template <class T, int Width>
void launch_queries(Context& ctx, const flash::BackwardJob& job, const RowTerms* terms) {
  const unsigned blocks = linear_grid(flash::row_shares(job.in.layout, kRows));
  launch(ctx, "attention_dq_hopper", hopper_query_gradients_kernel<T, Width>,
         {blocks, kHopperThreads, sizeof(QueryShared<T, Width>)},
         {.maps = map_backward(job, kRows, kKeys),
          .job = job,
          .order = order_of_rows(job.in, kRows),
          .terms = terms});
}

}  // namespace

void hopper_query_gradients(Context& ctx, const flash::BackwardJob& job, HeadClass heads,
                            const RowTerms* terms) {
  with_half_type(job.in.q.dtype, [&]<class T>(T) {
    (heads == HeadClass::d64 ? launch_queries<T, 64> : launch_queries<T, 128>)(ctx, job, terms);
  });
}

}  // namespace amaxis::cuda
