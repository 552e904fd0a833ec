// The chunks' gradients on wgmma. One block for each chunk and head has all its operands in shared
// memory at once, so each sum over v is a single product, made just before it is needed. A
// warpgroup takes half of each product's columns.
#include "amaxis/linear_attention/cuda/hopper_levels.h"
#include "amaxis/linear_attention/cuda/key_gradients.h"

namespace amaxis::cuda {
namespace {

constexpr int kSize = kHopperHeadSize;

using Wide = HalfRows<kSize>;
using Square = HalfRows<kChunk>;

template <class T>
struct States {
  SharedTile<T, kSize, kSize> state;   // before the chunk
  SharedTile<T, kSize, kSize> dstate;  // after it
};

template <class T>
struct Shared {
  union {
    States<T> states;
    HopperLevel<T> decayed;
  };
  HeadTile<T> update_reader;
  SquareTile<T> inverse;
  HeadTile<T> du;
  HeadTile<T> dout;
  HeadTile<T> u;            // first v, then beta times the errors, then u
  KeyTiles<T, kSize> keys;  // its q and k stay undecayed
  ChunkVectors<kSize> vectors;
  Ring<1> ring;
};

struct Arguments {
  ChunkSource q;
  ChunkSource k;
  ChunkSource v;
  ChunkSource dout;
  delta::BackwardJob job;
  const void* prepared;
  DeltaWorkspace workspace;
};

template <class T>
__device__ __forceinline__ void request_operands(const Arguments& args, const Chunk& chunk,
                                                 Shared<T>& shared) {
  const auto& prepared = static_cast<const HopperPrepared<T>*>(args.prepared)[blockIdx.x];
  request_chunk(shared.ring, chunk, [&](const ChunkDelivery& delivery) {
    delivery.whole(shared.update_reader, prepared.update_reader);
    delivery.whole(shared.inverse, prepared.inverse);
    delivery.whole(shared.vectors.beta, prepared.beta);
    delivery.values(shared.u, args.v);
    delivery.values(shared.dout, args.dout);
    delivery.keys(shared.keys.level.q, args.q);
    delivery.keys(shared.keys.level.k, args.k);
  });
}

// The states are FP32, which TMA cannot round, so they pass through registers. A warp takes 16
// whole rows of each, and has all their loads in flight before it uses one.
template <class T>
__device__ __forceinline__ void fetch_states(const Arguments& args, const Chunk& chunk,
                                             Shared<T>& shared) {
  constexpr int kRows = kSize * kWarpSize / kChunkThreads;
  constexpr int kWidth = kVectorWidth<float>;
  const int first_channel = kRows * warp_index();
  const int column = kWidth * lane_index();
  const Place first = chunk.state_place(first_channel);
  const float* const state = args.job.chunk_states.at<const float>(first) + column;
  const float* const dstate = args.workspace.dstates.at<const float>(first) + column;
  uint4 loaded[kRows][2];
  unrolled<kRows>([&](int row) {
    loaded[row][0] = hw::load_once(state + row * kSize);
    loaded[row][1] = hw::load_once(dstate + row * kSize);
  });
  unrolled<kRows>([&](int row) {
    const auto keep = [&](uint4 words, SharedTile<T, kSize, kSize>& tile) {
      Group<kWidth> values;
      unpack_vector<float>(words, values.values);
      hw::store(tile.element(first_channel + row, column),
                uint2{pack_word<T>(values.values), pack_word<T>(values.values + 2)});
      return values;
    };
    const Group<kWidth> before = keep(loaded[row][0], shared.states.state);
    const Group<kWidth> after = keep(loaded[row][1], shared.states.dstate);
    float sum = 0.0f;
    unrolled<kWidth>([&](int i) { sum += before[i] * after[i]; });
    sum = warp_reduce(sum, Sum{});
    if (lane_index() == 0) shared.vectors.ddecay[first_channel + row] = sum;
  });
}

// A thread's share of du, which is FP32 too: one group of columns in every 16th token.
template <class T>
class HeldDu {
 public:
  __device__ __forceinline__ HeldDu(const Heads& from, const Chunk& chunk) {
    unrolled<kGroups>([&](int i) {
      groups_[i] = group_at<float>(from, chunk.place(token(i)), column(), token(i) < chunk.tokens);
    });
  }

  __device__ __forceinline__ void deliver(const Heads& dv, const Chunk& chunk,
                                          Shared<T>& shared) const {
    unrolled<kGroups>([&](int i) {
      store_floats(shared.du.element(token(i), column()), groups_[i].values);
      deliver_dv(dv, chunk, token(i), column(), groups_[i], shared.vectors.beta[token(i)]);
    });
  }

 private:
  static constexpr int kRowThreads = kSize / kGroupWidth;
  static constexpr int kGroups = kChunk * kRowThreads / kChunkThreads;

  __device__ static int token(int i) {
    return static_cast<int>(threadIdx.x / kRowThreads) + i * (kChunk / kGroups);
  }
  __device__ static int column() {
    return static_cast<int>(threadIdx.x % kRowThreads) * kGroupWidth;
  }

  Group<kGroupWidth> groups_[kGroups];
};

// An operand from this warpgroup's half of its `Columns` on.
template <int Columns, class Operand>
__device__ __forceinline__ Operand own_half(const Operand& operand) {
  return operand.from(Columns / 2 * warpgroup_index());
}

// Starts this warpgroup's half of sums = a bᵀ.
template <int Depth = kSize, int Columns, class A, class B>
__device__ __forceinline__ void start_half(HalfRows<Columns>& sums, const A& a, const B& b) {
  start_product<Depth>(sums, Into::overwrite, a, own_half<Columns>(b));
}

// Turns v into u, and adds to this lane's share of dbeta.
template <class T>
__device__ __forceinline__ void recompute_updates(Shared<T>& shared, float (&dbeta)[2]) {
  Wide errors;
  start_half(errors, rows_of(shared.update_reader), columns_of(shared.states.state));
  finish_products<0>(errors);
  store_weighed_errors(errors, shared.u, shared.du, shared.vectors.beta, dbeta);
  publish_tiles();
  Wide u;
  start_half<kChunk>(u, rows_of(shared.inverse), columns_of(shared.u));
  finish_products<0>(u);
  __syncthreads();
  u.store_in(shared.u);
  publish_tiles();
}

template <class T>
__device__ __forceinline__ void sum_over_values(KeyGradients<T, kSize>& gradients,
                                                Shared<T>& shared, const float* key_pairs) {
  float dbeta[2] = {};
  recompute_updates(shared, dbeta);

  Square update_pairs;
  Square output_pairs;
  Wide k_at_end;
  start_half(update_pairs, rows_of(shared.du), rows_of(shared.u));
  start_half(output_pairs, rows_of(shared.dout), rows_of(shared.u));
  start_half(k_at_end, rows_of(shared.u), rows_of(shared.states.dstate));
  finish_products<0>(update_pairs, output_pairs, k_at_end);
  gradients.store_pair_gradients(update_pairs, output_pairs, dbeta, key_pairs);
  __syncthreads();
  gradients.deliver_dbeta();
  gradients.start_with_writes(k_at_end);

  // One after the other, to spare registers.
  Wide reader;
  start_half(reader, rows_of(shared.du), rows_of(shared.states.state));
  finish_products<0>(reader);
  gradients.add_key_reads(reader);
  start_half(reader, rows_of(shared.dout), rows_of(shared.states.state));
  finish_products<0>(reader);
  gradients.add_query_reads(reader);
}

// A pair matrix in registers, with zeros for the pairs of other levels.
template <class T, class Operand>
__device__ __forceinline__ HeldOperand<T, kChunk> in_level(Level level, const Operand& pairs) {
  HeldOperand<T, kChunk> held;
  unrolled<kTokenBlocks>([&](int block) {
    pairs.template load<Side::a>(held.steps[block], first_group_row(), 16 * block);
    unrolled<4>([&](int matrix) {
      held.steps[block][matrix] &= level.word_mask(first_group_row() + Wide::row(matrix % 2),
                                                   Wide::column(2 * block + matrix / 2));
    });
  });
  return held;
}

template <class T>
__device__ __forceinline__ void add_level(KeyGradients<T, kSize>& gradients,
                                          const KeyTiles<T, kSize>& tiles,
                                          const HopperLevel<T>& tokens, Level level) {
  Wide sums;
  const auto start = [&](Into into, const auto& pairs, const HeadTile<T>& paired) {
    HeldOperand<T, kChunk> held = in_level<T>(level, pairs);
    start_product(sums, into, held, own_half<kSize>(columns_of(paired)));
  };
  const auto add = [&](const HeadTile<T>& own_tile, float sign, Wide& gradient) {
    const Wide own = Wide::load(own_tile);
    finish_products<0>(sums);
    Wide::for_each([&](int held, int token, int channel) {
      gradients.dlog_decay[held] += sign * own[held] * sums[held];
      gradient[held] += (level.size > 0 ? tiles.weights.values[token][channel] : 1.0f) * sums[held];
    });
  };
  // Queries that read, keys that read, and keys that both read from.
  start(Into::overwrite, rows_of(tiles.doutput_pairs), tokens.k);
  add(tokens.q, 1.0f, gradients.dq);
  start(Into::overwrite, rows_of(tiles.dupdate_pairs), tokens.k);
  add(tokens.k, 1.0f, gradients.dk);
  start(Into::overwrite, columns_of(tiles.dupdate_pairs), tokens.k);
  start(Into::add, columns_of(tiles.doutput_pairs), tokens.q);
  add(tokens.k, -1.0f, gradients.dk);
}

template <class T>
__device__ __forceinline__ void differentiate_chunk(const Arguments& args, const Chunk& chunk) {
  auto& shared = aligned_shared_as<Shared<T>>();
  request_operands(args, chunk, shared);
  const HeldDu<T> du(args.workspace.du, chunk);
  fetch_states(args, chunk, shared);
  KeyGradients<T, kSize> gradients(args.job, chunk, shared.keys, shared.vectors);
  shared.ring.acquire(0);
  du.deliver(args.job.dv, chunk, shared);
  publish_tiles();

  sum_over_values(gradients, shared,
                  args.workspace.key_pairs + std::int64_t{blockIdx.x} * kChunk * kChunk);
  const HopperLevel<T>& undecayed = shared.keys.level;
  gradients.for_each_level([&](Level level) {
    if (level.size > 0) weigh_level(shared.decayed, undecayed, shared.keys.weights);
    add_level(gradients, shared.keys, level.size > 0 ? shared.decayed : undecayed, level);
  });
  gradients.deliver();
}

template <class T>
__global__ void __launch_bounds__(kChunkThreads, 1)
    hopper_gradients_kernel(const __grid_constant__ Arguments args) {
  if constexpr (hw::kTargetIsHopper) {
    const delta::Operands& in = args.job.in;
    if (delta::is_spare_chunk(in, blockIdx.x)) return;
    const Chunk chunk = delta::find_chunk(in, blockIdx.x);
    if (in.ill_conditioned[chunk.stream(in)] == 0) differentiate_chunk<T>(args, chunk);
  } else {
    hw::trap();
  }
}

}  // namespace

void hopper_differentiate_chunks(Context& ctx, const delta::BackwardJob& job, const void* prepared,
                                 const DeltaWorkspace& workspace) {
  const delta::Operands& in = job.in;
  with_half_type(in.q.dtype, [&]<class T>(T) {
    launch(ctx, "delta_gradients_hopper", hopper_gradients_kernel<T>,
           {linear_grid(in.chunks()), kChunkThreads, sizeof(Shared<T>)},
           {.q = by_key_head(in, in.q),
            .k = by_key_head(in, in.k),
            .v = by_value_head(in, in.v),
            .dout = by_value_head(in, job.dout),
            .job = job,
            .prepared = prepared,
            .workspace = workspace});
  });
}

}  // namespace amaxis::cuda
