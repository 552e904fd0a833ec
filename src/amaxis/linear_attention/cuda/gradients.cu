// One block for each chunk and head finds its tokens' gradients, given the states and their
// gradients. After the sums over v, it takes the gradients of the prepared operands back to q, k
// and g.
#include "amaxis/linear_attention/cuda/value_sums.h"

namespace amaxis::cuda {
namespace {

template <class T, int Keys>
struct KeyTiles {
  LevelTiles<T, Keys> level;
  Weights<Keys> weights;
  SquareTile<T> dupdate_pairs;  // both below the diagonal only
  SquareTile<T> doutput_pairs;
  GateSums<Keys> gate_sums;
  float dself[kChunk];  // the diagonal of doutput_pairs
  float dbeta[2][kChunk];
};

template <class T, int Keys>
struct Shared {
  union {
    SliceTiles<T, Keys> slice;
    KeyTiles<T, Keys> keys;
  };
  ChunkVectors<Keys> vectors;
};

// A block on the diagonal of a pair matrix, with only one level's pairs.
template <class Operand>
struct InLevel {
  Operand operand;
  Level level;

  template <Side Which>
  __device__ __forceinline__ void load(Fragment& fragment, int outer, int depth) const {
    operand.template load<Which>(fragment, outer, depth);
    if (level.size >= 16) return;
    unrolled<4>([&](int matrix) {
      const int row = lane_index() / 4 + matrix % 2 * 8;
      const int column = lane_index() % 4 * 2 + matrix / 2 * 8;
      fragment[matrix] &= (level.pairs(row, column) ? 0xFFFFu : 0u) |
                          (level.pairs(row, column + 1) ? 0xFFFF0000u : 0u);
    });
  }
};

template <class T, int Keys>
class KeyGradients {
  using Wide = HalfRows<Keys>;
  using Strip = WarpTile<16, kStripColumns>;

 public:
  __device__ __forceinline__ KeyGradients(const delta::BackwardJob& job, const Chunk& chunk,
                                          Shared<T, Keys>& shared)
      : job_(job),
        chunk_(chunk),
        tiles_(shared.keys),
        vectors_(shared.vectors),
        gates_(job.in, chunk, shared.keys.gate_sums) {}

  __device__ __forceinline__ void run(ValueSums<T, Keys>& sums, const float* key_pairs) {
    const delta::Operands& in = job_.in;
    store_pair_gradients(sums, key_pairs);
    tiles_.level.fill(in, chunk_, nullptr);
    if (job_.dbeta && thread() < chunk_.tokens) {
      deliver_one(tiles_.dbeta[0][thread()] + tiles_.dbeta[1][thread()], job_.dbeta);
    }
    start_with_writes(sums);
    add_reads(sums);
    for (Level level{in.per_channel() ? 1 : 0}; level.size < kChunk;
         level.size = level.size > 0 ? 2 * level.size : kChunk) {
      if (level.size > 0) {
        gates_.to_borders(level, tiles_.weights);
        tiles_.level.fill(in, chunk_, &tiles_.weights);
      }
      unrolled<Keys / 2 / kStripColumns>([&](int strip) { add_level(level, strip); });
    }
    stage(dq_);
    emit_staged(job_.dq);
    stage(dk_);
    emit_staged(job_.dk);
    deliver_gate_gradient();
  }

 private:
  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ __forceinline__ float q(int token, int channel) const {
    return to_float(*tiles_.level.q.element(token, channel));
  }
  __device__ __forceinline__ float k(int token, int channel) const {
    return to_float(*tiles_.level.k.element(token, channel));
  }
  __device__ __forceinline__ float& weight(int token, int channel) const {
    return tiles_.weights.values[token][channel];
  }

  // With one gate a head, the decays between tokens go into these.
  __device__ __forceinline__ void store_pair_gradients(ValueSums<T, Keys>& sums,
                                                       const float* key_pairs) {
    using Square = HalfRows<kChunk>;
    const bool by_head = !job_.in.per_channel();
    if (by_head) gates_.between_pairs(tiles_.weights);
    Square::for_each([&](int held, int i, int j) {
      float& update = sums.update_pairs[held];
      float& output = sums.output_pairs[held];
      if (i > j) sums.dbeta[Square::held_row(held)] -= update * key_pairs[i * kChunk + j];
      if (i == j) tiles_.dself[i] = output * job_.in.scale;
      const float between = by_head && i > j ? weight(i, j) : 1.0f;
      update = i > j ? -vectors_.beta[i] * update * between : 0.0f;
      output = i > j ? job_.in.scale * output * between : 0.0f;
    });
    sums.update_pairs.store_in(tiles_.dupdate_pairs);
    sums.output_pairs.store_in(tiles_.doutput_pairs);
    unrolled<2>([&](int row) {
      const float sum = row_reduce(sums.dbeta[row], Sum{});
      if (lane_index() % 4 == 0)
        tiles_.dbeta[warp_half()][Square::first_token() + Square::row(row)] = sum;
    });
  }

  // What tokens write to the chunk's last state. The last token's write has no decay, and would
  // only add rounding noise to dg.
  __device__ __forceinline__ void start_with_writes(const ValueSums<T, Keys>& sums) {
    gates_.until_end(tiles_.weights);
    Wide::for_each([&](int held, int token, int channel) {
      dk_[held] = sums.k_at_end[held] * weight(token, channel);
      weight(token, channel) = token < chunk_.tokens - 1 ? k(token, channel) * dk_[held] : 0.0f;
      dlog_decay_[held] = -weight(token, channel);
    });
    __syncthreads();
    if (thread() >= Keys) return;
    float at_end = vectors_.ddecay[thread()] * gates_.whole_decay(thread());
    for (int token = 0; token < kChunk; ++token) {
      at_end += weight(token, thread());
    }
    vectors_.ddecay[thread()] = at_end;
  }

  // What tokens read from the chunk's first state, and from themselves, which has no decay either.
  __device__ __forceinline__ void add_reads(const ValueSums<T, Keys>& sums) {
    gates_.since_start(tiles_.weights);
    Wide::for_each([&](int held, int token, int channel) {
      const float dquery = sums.output_reader[held] * weight(token, channel) * job_.in.scale;
      const float dkey = sums.update_reader[held] * weight(token, channel) * -vectors_.beta[token];
      dlog_decay_[held] += q(token, channel) * dquery + k(token, channel) * dkey;
      dq_[held] = dquery + tiles_.dself[token] * k(token, channel);
      dk_[held] += dkey + tiles_.dself[token] * q(token, channel);
    });
  }

  // sums += pairs * tokens, over the level's blocks below the diagonal, or above it if
  // `Transposed`.
  template <bool Transposed>
  __device__ __forceinline__ static void add_paired(Strip& sums, int first_column, Level level,
                                                    const SquareTile<T>& pairs,
                                                    const KeyTile<T, Keys>& tokens) {
    using Operand = TileOperand<SquareTile<T>, Transposed>;
#pragma unroll 1
    for (int block = Transposed ? token_block() : 0;
         block < (Transposed ? kTokenBlocks : token_block() + 1); ++block) {
      if (!level.pairs_blocks(token_block(), block)) continue;
      multiply_add<16>(sums, InLevel<Operand>{{pairs, Wide::first_token(), 16 * block}, level},
                       columns_of(tokens).from(first_column, 16 * block));
    }
  }

  // A pair's term enters dlog_decay_ at both its tokens, from the same rounded operands, so that
  // the two cancel in FP32 for the gates before the pair.
  __device__ __forceinline__ void add_level(Level level, int strip) {
    const auto add = [&](const Strip& sums, const KeyTile<T, Keys>& own, float sign,
                         Wide& gradient) {
      Wide::for_each([&](int held, int token, int channel) {
        if (Wide::strip_of(held) != strip) return;
        const float sum = sums[Wide::held_in_strip(held)];
        dlog_decay_[held] += sign * to_float(*own.element(token, channel)) * sum;
        gradient[held] += (level.size > 0 ? weight(token, channel) : 1.0f) * sum;
      });
    };
    const LevelTiles<T, Keys>& tokens = tiles_.level;
    const int column = Wide::first_column() + strip * kStripColumns;
    Strip of_queries;
    add_paired<false>(of_queries, column, level, tiles_.doutput_pairs, tokens.k);
    add(of_queries, tokens.q, 1.0f, dq_);
    Strip of_reading_keys;
    add_paired<false>(of_reading_keys, column, level, tiles_.dupdate_pairs, tokens.k);
    add(of_reading_keys, tokens.k, 1.0f, dk_);
    Strip of_written_keys;
    add_paired<true>(of_written_keys, column, level, tiles_.dupdate_pairs, tokens.k);
    add_paired<true>(of_written_keys, column, level, tiles_.doutput_pairs, tokens.q);
    add(of_written_keys, tokens.k, -1.0f, dk_);
  }

  __device__ __forceinline__ void stage(Wide& values) {
    __syncthreads();
    values.store_in(tiles_.weights);
    __syncthreads();
  }

  __device__ __forceinline__ void emit_staged(const Heads& to) const {
    emit_rows(tiles_.weights, to ? chunk_.tokens : 0, to.width,
              [&](int token) { return RowTarget{to.destination(chunk_.place(token)), 1.0f}; });
  }

  __device__ __forceinline__ void deliver_one(float value, const Heads& to) const {
    emit(Group<1>{{value}}, to.destination(chunk_.place(thread())), 0, 0);
  }

  // A gate is part of the log decay of its own token, of all later ones, and of the chunk's end.
  __device__ __forceinline__ void deliver_gate_gradient() {
    stage(dlog_decay_);
    if (thread() < Keys) {
      float later = vectors_.ddecay[thread()];
      for (int token = kChunk - 1; token >= 0; --token) {
        weight(token, thread()) = later += weight(token, thread());
      }
    }
    __syncthreads();
    if (job_.in.per_channel()) return emit_staged(job_.dg);
    if (!job_.dg || thread() >= chunk_.tokens) return;
    float sum = 0.0f;
    for (int channel = 0; channel < Keys; ++channel) {
      sum += weight(thread(), (channel + thread()) % Keys);  // staggered across the banks
    }
    deliver_one(sum, job_.dg);
  }

  const delta::BackwardJob& job_;
  const Chunk& chunk_;
  KeyTiles<T, Keys>& tiles_;
  ChunkVectors<Keys>& vectors_;
  const Gates<Keys> gates_;
  Wide dq_;
  Wide dk_;
  Wide dlog_decay_;  // of the sum of g from the chunk's start to each token
};

template <class T, int Keys>
__global__ void __launch_bounds__(kChunkThreads, 1)
    gradients_kernel(delta::BackwardJob job, const Prepared<T, Keys>* all_prepared,
                     DeltaWorkspace workspace) {
  if (delta::is_spare_chunk(job.in, blockIdx.x)) return;
  const Chunk chunk = delta::find_chunk(job.in, blockIdx.x);
  if (job.in.ill_conditioned[chunk.stream(job.in)] != 0) return;
  auto& shared = shared_as<Shared<T, Keys>>();
  const Prepared<T, Keys>& prepared = all_prepared[blockIdx.x];
  start_copying(shared.slice.update_reader, prepared.update_reader);
  start_copying(shared.slice.inverse, prepared.inverse);
  if (threadIdx.x < kChunk) shared.vectors.beta[threadIdx.x] = prepared.beta[threadIdx.x];
  __syncthreads();

  ValueSums<T, Keys> sums;
  for (int first = 0; first < job.in.v.width; first += kSlice) {
    sums.add_slice(job, workspace, chunk, first, shared.slice, shared.vectors);
  }
  KeyGradients<T, Keys>(job, chunk, shared)
      .run(sums, workspace.key_pairs + std::int64_t{blockIdx.x} * kChunk * kChunk);
}

}  // namespace

void differentiate_chunks(Context& ctx, const delta::BackwardJob& job, const void* prepared,
                          const DeltaWorkspace& workspace) {
  with_chunk_shape(job.in, [&]<class T>(T, auto keys) {
    constexpr int kKeys = decltype(keys)::value;
    launch(ctx, "delta_gradients", gradients_kernel<T, kKeys>,
           {linear_grid(job.in.chunks()), kChunkThreads, sizeof(Shared<T, kKeys>)}, job,
           static_cast<const Prepared<T, kKeys>*>(prepared), workspace);
  });
}

}  // namespace amaxis::cuda
