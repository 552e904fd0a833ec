// The second half of a chunk's gradients: from those of the prepared operands back to q, k and g.
// Here are the steps that need no tensor cores.
#pragma once

#include "amaxis/linear_attention/cuda/value_sums.h"

namespace amaxis::cuda {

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

// A kernel takes the public steps in their order, with all threads. Their arguments are the sums
// that `ValueSums` describes.
template <class T, int Keys>
class KeyGradients {
 public:
  using Wide = HalfRows<Keys>;
  using Square = HalfRows<kChunk>;

  Wide dq;
  Wide dk;
  Wide dlog_decay;  // of the sum of g from the chunk's start to each token

  __device__ __forceinline__ KeyGradients(const delta::BackwardJob& job, const Chunk& chunk,
                                          KeyTiles<T, Keys>& tiles, ChunkVectors<Keys>& vectors)
      : job_(job),
        chunk_(chunk),
        tiles_(tiles),
        vectors_(vectors),
        gates_(job.in, chunk, tiles.gate_sums) {}

  // With one gate a head, the decays between tokens go into these.
  __device__ __forceinline__ void store_pair_gradients(Square& update_pairs, Square& output_pairs,
                                                       float (&dbeta)[2], const float* key_pairs) {
    const bool by_head = !job_.in.per_channel();
    if (by_head) gates_.between_pairs(tiles_.weights);
    Square::for_each([&](int held, int i, int j) {
      float& update = update_pairs[held];
      float& output = output_pairs[held];
      if (i > j) dbeta[Square::held_row(held)] -= update * key_pairs[i * kChunk + j];
      if (i == j) tiles_.dself[i] = output * job_.in.scale;
      const float between = by_head && i > j ? weight(i, j) : 1.0f;
      update = i > j ? -vectors_.beta[i] * update * between : 0.0f;
      output = i > j ? job_.in.scale * output * between : 0.0f;
    });
    update_pairs.store_in(tiles_.dupdate_pairs);
    output_pairs.store_in(tiles_.doutput_pairs);
    unrolled<2>([&](int row) {
      const float sum = row_reduce(dbeta[row], Sum{});
      if (lane_index() % 4 == 0)
        tiles_.dbeta[warp_half()][Square::first_token() + Square::row(row)] = sum;
    });
  }

  // After a barrier. From here on, the tiles of `level` must hold q and k.
  __device__ __forceinline__ void deliver_dbeta() const {
    if (!job_.dbeta || thread() >= chunk_.tokens) return;
    deliver_one(tiles_.dbeta[0][thread()] + tiles_.dbeta[1][thread()], job_.dbeta);
  }

  // What tokens write to the chunk's last state. The last token's write has no decay, and would
  // only add rounding noise to dg.
  __device__ __forceinline__ void start_with_writes(const Wide& k_at_end) {
    gates_.until_end(tiles_.weights);
    const Wide k = Wide::load(tiles_.level.k);
    Wide::for_each([&](int held, int token, int channel) {
      dk[held] = k_at_end[held] * weight(token, channel);
      weight(token, channel) = token < chunk_.tokens - 1 ? k[held] * dk[held] : 0.0f;
      dlog_decay[held] = -weight(token, channel);
    });
    __syncthreads();
    if (thread() >= Keys) return;
    float at_end = vectors_.ddecay[thread()] * gates_.whole_decay(thread());
    for (int token = 0; token < kChunk; ++token) {
      at_end += weight(token, thread());
    }
    vectors_.ddecay[thread()] = at_end;
  }

  // What keys read from the chunk's first state.
  __device__ __forceinline__ void add_key_reads(const Wide& update_reader) {
    gates_.since_start(tiles_.weights);
    const Wide k = Wide::load(tiles_.level.k);
    Wide::for_each([&](int held, int token, int channel) {
      const float dkey = update_reader[held] * weight(token, channel) * -vectors_.beta[token];
      dlog_decay[held] += k[held] * dkey;
      dk[held] += dkey;
    });
  }

  // The same for queries, which also read their own token. That has no decay either.
  __device__ __forceinline__ void add_query_reads(const Wide& output_reader) {
    const Wide q = Wide::load(tiles_.level.q);
    const Wide k = Wide::load(tiles_.level.k);
    Wide::for_each([&](int held, int token, int channel) {
      const float dquery = output_reader[held] * weight(token, channel) * job_.in.scale;
      dlog_decay[held] += q[held] * dquery;
      dq[held] = dquery + tiles_.dself[token] * k[held];
      dk[held] += tiles_.dself[token] * q[held];
    });
  }

  // Calls add(level), which adds the terms of the level's pairs. With a gate for each channel,
  // `weights` then holds the level's decays. A pair's term must enter dlog_decay at both its tokens
  // from the same rounded operands, so that the two cancel in FP32 for the gates before the pair.
  template <class Add>
  __device__ __forceinline__ void for_each_level(Add add) {
    for (Level level{job_.in.per_channel() ? 1 : 0}; level.size < kChunk;
         level.size = level.size > 0 ? 2 * level.size : kChunk) {
      if (level.size > 0) gates_.to_borders(level, tiles_.weights);
      add(level);
    }
  }

  __device__ __forceinline__ void deliver() {
    stage(dq);
    emit_staged(job_.dq);
    stage(dk);
    emit_staged(job_.dk);
    deliver_gate_gradient();
  }

 private:
  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ __forceinline__ float& weight(int token, int channel) const {
    return tiles_.weights.values[token][channel];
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
    stage(dlog_decay);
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
};

}  // namespace amaxis::cuda
