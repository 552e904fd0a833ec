// The scans on wgmma. Each consumer warpgroup keeps a slice of the state in its accumulators, and
// the producer, the block's last warpgroup, runs a chunk ahead of them.
#include "amaxis/linear_attention/cuda/hopper_inputs.h"
#include "amaxis/linear_attention/cuda/scan_tiles.h"

namespace amaxis::cuda {
namespace {

constexpr int kSlices = kHopperHeadSize / kSlice;
constexpr int kStages = 2;
constexpr int kMostThreads = (kSlices + 1) * kGroupThreads;

using State = ScanState<kHopperHeadSize>;  // [slice, K]

template <class T>
struct alignas(1024) Stage {
  TokenSlice<T> tokens[kSlices];  // of v or dout, for each consumer
  HopperPrepared<T> prepared;
};

template <class T>
struct Shared {
  Stage<T> stages[kStages];
  TokenSlice<T> outputs[kSlices];
  Ring<kStages> ring;
};

template <class Job>
struct Arguments {
  ChunkSource first_slice;  // of v or dout
  ChunkSource second_slice;
  Job job;
  const void* prepared;
  DeltaWorkspace workspace;
};

// What a consumer has of one chunk.
template <class T>
struct Step {
  Chunk chunk;
  const HopperPrepared<T>& prepared;
  const TokenSlice<T>& tokens;
  TokenSlice<T>& outputs;
};

// Chunks' states are dense, which makes all 64 addresses constant offsets from one.
[[maybe_unused]] __device__ __forceinline__ void save(State& state, const Heads& to,
                                                      const Chunk& chunk) {
  if (!to) return;
  float* const own =
      to.at<float>(chunk.state_place(State::column(0))) + first_state_column() + State::row(0);
  unrolled<State::kHeld>([&](int held) {
    const int channel = held / 2 % State::kHeldPairs * 8 + held % 2;
    own[channel * kHopperHeadSize + 8 * State::held_row(held)] = state[held];
  });
}

template <class Element>
struct Forward {
  using T = Element;
  using Job = delta::ForwardJob;

  __device__ __forceinline__ static int chunk_index(const delta::Stream& /*stream*/, int step) {
    return step;
  }
  __device__ __forceinline__ static const Heads& start(const Job& job) {
    return job.in.initial_state;
  }
  __device__ __forceinline__ static const Heads& end(const Job& job) { return job.final_state; }
  __device__ __forceinline__ static const Heads& saved(const Arguments<Job>& args) {
    return args.job.chunk_states;
  }

  __device__ __forceinline__ static void advance(State& state, const Arguments<Job>& args,
                                                 const Step<T>& step) {
    const HopperPrepared<T>& prepared = step.prepared;
    HeldOperand<T, kHopperHeadSize> held_state;
    held_state.round(state);
    TokenTile errors = load_sums<T, TokenTile>(columns_of(step.tokens).from(column_in_slice()));
    TokenTile out;
    start_product(errors, Into::add, held_state, rows_of(prepared.update_reader));
    start_product(out, Into::overwrite, held_state, rows_of(prepared.output_reader));

    finish_products<1>(errors);
    scale_columns(errors, prepared.beta);
    HeldOperand<T, kChunk> held_errors;
    held_errors.round(errors);
    TokenTile u;
    start_product(u, Into::overwrite, held_errors, rows_of(prepared.inverse));
    scale_columns(state, prepared.whole_decay);

    finish_products<0>(out, u);
    HeldOperand<T, kChunk> held_u;
    held_u.round(u);
    start_product(out, Into::add, held_u, rows_of(prepared.output_pairs));
    start_product(state, Into::add, held_u, columns_of(prepared.k_at_end));
    finish_products<1>(out);
    deliver_outputs(out, step.outputs, args.job.out, step.chunk);
    finish_products<0>(state);
  }
};

template <class Element>
struct Reverse {
  using T = Element;
  using Job = delta::BackwardJob;

  __device__ __forceinline__ static int chunk_index(const delta::Stream& stream, int step) {
    return stream.chunks() - 1 - step;
  }
  __device__ __forceinline__ static const Heads& start(const Job& job) { return job.dfinal_state; }
  __device__ __forceinline__ static const Heads& end(const Job& job) { return job.dinitial_state; }
  __device__ __forceinline__ static const Heads& saved(const Arguments<Job>& args) {
    return args.workspace.dstates;
  }

  __device__ __forceinline__ static void advance(State& dstate, const Arguments<Job>& args,
                                                 const Step<T>& step) {
    const HopperPrepared<T>& prepared = step.prepared;
    const auto dout = columns_of(step.tokens);
    HeldOperand<T, kHopperHeadSize> held_dstate;
    held_dstate.round(dstate);
    TokenTile direct;  // du, but for what passes through later updates of the chunk
    start_product<kChunk>(direct, Into::overwrite, dout, columns_of(prepared.output_pairs));
    start_product(direct, Into::add, held_dstate, rows_of(prepared.k_at_end));

    finish_products<0>(direct);
    HeldOperand<T, kChunk> held_direct;
    held_direct.round(direct);
    TokenTile du;
    start_product(du, Into::overwrite, held_direct, columns_of(prepared.inverse));
    scale_columns(dstate, prepared.whole_decay);
    start_product<kChunk>(dstate, Into::add, dout, columns_of(prepared.output_reader));

    finish_products<1>(du);
    TokenTile derrors = du;
    scale_columns(derrors, prepared.beta);
    HeldOperand<T, kChunk> held_derrors;
    held_derrors.round(derrors);
    start_product(dstate, Into::add, held_derrors, columns_of(prepared.update_reader));
    deliver_du(du, args.workspace.du, step.chunk);
    finish_products<0>(dstate);
  }
};

[[maybe_unused]] __device__ __forceinline__ int consumers() {
  return static_cast<int>(blockDim.x) / kGroupThreads - 1;
}

template <class Pass, class T = typename Pass::T>
__device__ __forceinline__ void produce_chunks(const Arguments<typename Pass::Job>& args,
                                               Shared<T>& shared) {
  const delta::Operands& in = args.job.in;
  const delta::Stream stream(in, blockIdx.x);
  const auto* all_prepared = static_cast<const HopperPrepared<T>*>(args.prepared);
  for (int step = 0; step < stream.chunks(); ++step) {
    const Chunk chunk = stream.chunk(Pass::chunk_index(stream, step));
    shared.ring.fill(step, [&](int index, hw::Barrier& landed) {
      Stage<T>& stage = shared.stages[index];
      const ChunkDelivery delivery{chunk, landed};
      delivery.whole(stage.prepared, all_prepared[chunk.tile * in.heads + chunk.first.head]);
#pragma unroll 1
      for (int group = 0; group < consumers(); ++group) {
        const bool first = blockIdx.y + group == 0;
        delivery.values(stage.tokens[group], first ? args.first_slice : args.second_slice);
      }
    });
  }
}

template <class Pass, class T = typename Pass::T>
__device__ __forceinline__ void consume_chunks(const Arguments<typename Pass::Job>& args,
                                               Shared<T>& shared, int group) {
  const delta::Stream stream(args.job.in, blockIdx.x);
  State state;
  state.fetch(Pass::start(args.job), stream.state_place(0), kHopperHeadSize);
  for (int step = 0; step < stream.chunks(); ++step) {
    const Chunk chunk = stream.chunk(Pass::chunk_index(stream, step));
    save(state, Pass::saved(args), chunk);  // while the chunk's operands land
    const Stage<T>& stage = shared.stages[shared.ring.acquire(step)];
    Pass::advance(state, args, {chunk, stage.prepared, stage.tokens[group], shared.outputs[group]});
    shared.ring.release(step);
  }
  const Heads& end = Pass::end(args.job);
  state.deliver(end, stream.state_place(0), kHopperHeadSize, end.accumulate);
}

template <class Pass>
__global__ void __launch_bounds__(kMostThreads, 1)
    hopper_scan_kernel(const __grid_constant__ Arguments<typename Pass::Job> args) {
  if constexpr (hw::kTargetIsHopper) {
    if (args.job.in.ill_conditioned[blockIdx.x] != 0) return;
    auto& shared = aligned_shared_as<Shared<typename Pass::T>>();
    if (threadIdx.x == 0) shared.ring.initialize(kGroupWarps, consumers() * kGroupWarps);
    __syncthreads();
    // All start with 168 registers.
    if (const int group = warpgroup_index(); group == consumers()) {
      hw::lower_registers<56>();
      produce_chunks<Pass>(args, shared);
    } else {
      hw::raise_registers<224>();
      consume_chunks<Pass>(args, shared, group);
    }
  } else {
    hw::trap();
  }
}

ChunkSource slice_of(const delta::Operands& in, Heads tokens, int slice) {
  tokens.data = static_cast<std::uint16_t*>(tokens.data) + slice * kSlice;
  tokens.width = kSlice;
  return by_value_head(in, tokens);
}

// A block with both slices reads each `Prepared` once. They get a block each while SMs are idle.
template <class Pass>
void launch_scan(Context& ctx, const char* name, const typename Pass::Job& job, const Heads& tokens,
                 const void* prepared, const DeltaWorkspace& workspace = {}) {
  const delta::Operands& in = job.in;
  const unsigned blocks = in.streams() * kSlices <= multiprocessor_count(ctx) ? kSlices : 1;
  const unsigned threads = (kSlices / blocks + 1) * kGroupThreads;
  launch(ctx, name, hopper_scan_kernel<Pass>,
         {dim3(linear_grid(in.streams()), blocks), threads, sizeof(Shared<typename Pass::T>)},
         {slice_of(in, tokens, 0), slice_of(in, tokens, 1), job, prepared, workspace});
}

}  // namespace

void hopper_scan_chunks(Context& ctx, const delta::ForwardJob& job, const void* prepared) {
  with_half_type(job.in.q.dtype, [&]<class T>(T) {
    launch_scan<Forward<T>>(ctx, "delta_scan_hopper", job, job.in.v, prepared);
  });
}

void hopper_scan_chunks_backward(Context& ctx, const delta::BackwardJob& job, const void* prepared,
                                 const DeltaWorkspace& workspace) {
  with_half_type(job.in.q.dtype, [&]<class T>(T) {
    launch_scan<Reverse<T>>(ctx, "delta_reverse_scan_hopper", job, job.dout, prepared, workspace);
  });
}

}  // namespace amaxis::cuda
