// A block owns 128 rows, 64 for each consumer, and the producer streams their keys and values. The
// exponentials hide behind products twice over: a consumer's softmax runs during its own product
// with the previous values, and during the other consumer's products.
#include "amaxis/attention/cuda/forward.h"
#include "amaxis/attention/cuda/hopper_block.h"

namespace amaxis::cuda {
namespace {

template <class Element, int Width, int Keys>
struct ForwardShape {
  using T = Element;
  static constexpr int kWidth = Width;
  static constexpr int kRows = kConsumers * kGroupRows;
  static constexpr int kKeys = Keys;

  struct Inputs {
    SharedTile<T, kRows, Width> q;
    SharedTile<T, Keys, Width> k[kHopperStages];
    SharedTile<T, Keys, Width> v[kHopperStages];
  };
  struct Shared {
    union {
      Inputs inputs;
      ForwardResults<kRows, Width> results;
    };
    Ring<1> q_ring;
    Ring<kHopperStages> k_ring;
    Ring<kHopperStages> v_ring;
    RowAssignment<kRows, Keys> work;
  };
};

struct ForwardArguments {
  HeadsMap q;
  HeadsMap k;
  HeadsMap v;
  flash::ForwardJob job;
  LongestFirst order;
};

// Keys run one tile ahead of values, which is the order in which they are used.
template <class Shared>
__device__ __forceinline__ void produce_inputs(const ForwardArguments& args, Shared& shared) {
  const flash::Operands& in = args.job.in;
  const auto& work = shared.work;
  const int tiles = work.key_tiles();
  if (tiles == 0) return;
  shared.q_ring.fill(0, [&](int, hw::Barrier& landed) {
    Delivery{work.segment(in), work.rows, landed}.rows(shared.inputs.q, in.q, args.q);
  });
  for (int tile = 0; tile <= tiles; ++tile) {
    if (tile < tiles) {
      shared.k_ring.fill(tile, [&](int stage, hw::Barrier& landed) {
        const Delivery delivery{work.segment(in), work.key_tile(tile), landed};
        delivery.keys(shared.inputs.k[stage], in.k, args.k);
      });
    }
    if (tile > 0) {
      shared.v_ring.fill(tile - 1, [&](int stage, hw::Barrier& landed) {
        const Delivery delivery{work.segment(in), work.key_tile(tile - 1), landed};
        delivery.keys(shared.inputs.v[stage], in.v, args.v);
      });
    }
  }
}

// Makes the consumers start their products in turn, so that their softmaxes alternate too.
class Turns {
 public:
  __device__ __forceinline__ explicit Turns(int group) : group_(group) {
    if (group_ == 1) pass();
  }
  __device__ __forceinline__ void take() const {
    hw::sync_named(kFirstTurn + group_, kConsumerThreads);
  }
  __device__ __forceinline__ void pass() const {
    hw::arrive_named(kFirstTurn + 1 - group_, kConsumerThreads);
  }
  // The last turn that is passed has no products, but must be taken.
  __device__ __forceinline__ void end() const {
    if (group_ == 0) take();
  }

 private:
  int group_;
};

template <class Shape>
class ForwardConsumer {
  using Shared = typename Shape::Shared;
  using Scores = GroupSums<Shape::kKeys>;
  using Factors = Group<Scores::kHeldRows>;

 public:
  __device__ __forceinline__ ForwardConsumer(Shared& shared, int group, float scale)
      : shared_(shared), group_(group), scale_(scale) {}

  __device__ __forceinline__ void attend(int tiles) {
    shared_.q_ring.acquire(0);
    Scores first;
    start_scores(first, shared_.k_ring.acquire(0));
    finish_products<0>(first);
    weigh(first, 0);
    weights_.round(first);

    const Turns turns(group_);
    if (tiles > 1) shared_.k_ring.acquire(1);
    for (int tile = 1; tile < tiles; ++tile) {
      Scores scores;
      turns.take();
      start_scores(scores, shared_.k_ring.stage(tile));
      start_values(tile - 1);
      turns.pass();

      finish_products<1>(scores);
      const Factors factors = weigh(scores, tile);
      // Without this branch between them, ptxas moves the wait below ahead of the softmax.
      pin(scores);
      if (tile + 1 < tiles) shared_.k_ring.acquire(tile + 1);

      finish_values(tile - 1);
      unrolled<Sums::kHeld>([&](int i) { sums_[i] *= factors[Sums::held_row(i)]; });
      weights_.round(scores);
    }
    start_values(tiles - 1);
    turns.end();
    finish_values(tiles - 1);
  }

  __device__ __forceinline__ void stage_results() {
    shared_.results.stage(sums_, softmax_, {16u * warp_index(), 0});
  }

 private:
  using Sums = GroupSums<Shape::kWidth>;

  __device__ __forceinline__ void start_scores(Scores& scores, int stage) {
    start_product<Shape::kWidth>(scores, Into::overwrite,
                                 rows_of(shared_.inputs.q).from(group_ * kGroupRows),
                                 rows_of(shared_.inputs.k[stage]));
  }

  // Turns finished scores into weights. Returns what the sums of earlier keys must be scaled by.
  __device__ __forceinline__ Factors weigh(Scores& scores, int tile) {
    shared_.k_ring.release(tile);
    expose_overflow(scores);
    mask_warp_rows(scores, shared_.work.visible + 16 * warp_index(), shared_.work.key_tile(tile));
    Factors factors;
    softmax_.weigh(scores, scale_, [&](int held, float factor) { factors[held] = factor; });
    return factors;
  }

  __device__ __forceinline__ void start_values(int tile) {
    const int stage = shared_.v_ring.acquire(tile);
    start_product(sums_, Into::add, weights_, columns_of(shared_.inputs.v[stage]));
  }

  __device__ __forceinline__ void finish_values(int tile) {
    finish_products<0>(sums_);
    shared_.v_ring.release(tile);
  }

  Shared& shared_;
  int group_;
  float scale_;
  RunningSoftmax<Scores::kHeldRows> softmax_;
  HeldOperand<typename Shape::T, Shape::kKeys> weights_;
  Sums sums_;
};

template <class Shape>
__device__ __forceinline__ void run_forward_block(const ForwardArguments& args) {
  const flash::ForwardJob& job = args.job;
  auto& shared = aligned_shared_as<typename Shape::Shared>();
  if (threadIdx.x == 0) {
    shared.q_ring.initialize(kGroupWarps, kConsumerWarps);
    shared.k_ring.initialize(kGroupWarps, kConsumerWarps);
    shared.v_ring.initialize(kGroupWarps, kConsumerWarps);
  }
  const int splits = job.partials.splits;
  if (!shared.work.assign(job.in.layout, args.order.share(blockIdx.x / splits), splits)) return;

  const auto consume = [&](int group) {
    ForwardConsumer<Shape> consumer(shared, group, job.in.scale * flash::kLog2E);
    if (const int tiles = shared.work.key_tiles(); tiles > 0) consumer.attend(tiles);
    stage_over_inputs(consumer);
    shared.results.deliver(job, shared.work, kConsumerThreads);
  };
  take_roles([&] { produce_inputs(args, shared); }, consume);
}

template <class Shape>
__global__ void __launch_bounds__(kHopperThreads, 1)
    hopper_forward_kernel(const __grid_constant__ ForwardArguments args) {
  if constexpr (hw::kTargetIsHopper) {
    run_forward_block<Shape>(args);
  } else {
    hw::trap();
  }
}

template <class Shape>
void launch_forward(Context& ctx, const flash::ForwardJob& job) {
  const flash::Operands& in = job.in;
  const unsigned blocks =
      linear_grid(flash::row_shares(in.layout, Shape::kRows) * job.partials.splits);
  launch(ctx, "attention_hopper", hopper_forward_kernel<Shape>,
         {blocks, kHopperThreads, sizeof(typename Shape::Shared)},
         {.q = map_rows(in.layout, in.q, Shape::kRows),
          .k = map_keys(in.layout, in.k, Shape::kKeys),
          .v = map_keys(in.layout, in.v, Shape::kKeys),
          .job = job,
          .order = order_of_rows(in, Shape::kRows)});
}

}  // namespace

void hopper_forward(Context& ctx, const flash::ForwardJob& job, HeadClass heads) {
  with_half_type(job.in.q.dtype, [&]<class T>(T) {
    switch (heads) {
      case HeadClass::d64: return launch_forward<ForwardShape<T, 64, 128>>(ctx, job);
      case HeadClass::d128: return launch_forward<ForwardShape<T, 128, 128>>(ctx, job);
      default: return launch_forward<ForwardShape<T, 256, 64>>(ctx, job);
    }
  });
}

}  // namespace amaxis::cuda
