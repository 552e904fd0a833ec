// The steps of making a `Prepared` that need no tensor cores. A block takes one chunk and head.
#pragma once

#include "amaxis/linear_attention/cuda/decays.h"

namespace amaxis::cuda {

// Rounding a larger inverse to 16 bits can make the state grow without bound. For unit keys a
// column's squares sum to at most 1 + beta / (2 - beta), so this takes aligned keys and a beta
// over 1.75.
inline constexpr float kMaxColumnSquares = 8.0f;

template <class T, int Keys>
struct PreparationTiles {
  LevelTiles<T, Keys> level;
  Weights<Keys> weights;
  GateSums<Keys> gate_sums;
  float beta[kChunk];
  int* ill_conditioned;  // the stream's mark, here to spare registers
};

// The first half of the warps finds the key pairs instead.
__device__ __forceinline__ bool finds_output_pairs() {
  return warp_half() == 1;
}

// Writes beta and the whole chunk's decay. All threads must call.
template <class T, int Keys>
__device__ __forceinline__ Gates<Keys> begin_preparation(const delta::Operands& in,
                                                         const Chunk& chunk,
                                                         PreparationTiles<T, Keys>& shared,
                                                         Prepared<T, Keys>& prepared) {
  const int thread = static_cast<int>(threadIdx.x);
  if (thread == 0) shared.ill_conditioned = in.ill_conditioned + chunk.stream(in);
  if (thread < kChunk) {
    prepared.beta[thread] = shared.beta[thread] =
        thread < chunk.tokens ? *in.beta.at<const float>(chunk.place(thread)) : 0.0f;
  }
  const Gates<Keys> gates(in, chunk, shared.gate_sums);
  if (thread < Keys) prepared.whole_decay[thread] = gates.whole_decay(thread);
  return gates;
}

// This thread's column of (I + lower)⁻¹, by substitution in FP32. Returns its squared norm.
template <class T, int Keys>
__device__ __forceinline__ float invert_column(const Weights<Keys>& lower, SquareTile<T>& inverse) {
  const int column = static_cast<int>(threadIdx.x);
  float solved[kChunk] = {};
  float squares = 0.0f;
  unrolled<kChunk>([&](int i) {
    float sums[4] = {i == column ? 1.0f : 0.0f};
    unrolled<kChunk>([&](int j) {
      if (j < i) sums[j % 4] -= lower.values[i][j] * solved[j];
    });
    solved[i] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    *inverse.element(i, column) = from_float<T>(solved[i]);
    squares += solved[i] * solved[i];
  });
  return squares;
}

// Writes the output pairs and the inverse, given each warp's block row of pairs, and marks an
// ill-conditioned stream. `all_key_pairs` may be null. All threads must call.
template <class Pairs, class T, int Keys>
__device__ __forceinline__ void finish_preparation(Pairs& pairs, float scale,
                                                   PreparationTiles<T, Keys>& shared,
                                                   Prepared<T, Keys>& prepared,
                                                   float* all_key_pairs) {
  __syncthreads();
  pairs.for_each_pair([&](const float(&pair)[2], int row, int j) {
    const int i = 16 * token_block() + row;
    const float factor = finds_output_pairs() ? scale : shared.beta[i];
    const float scaled[2] = {pair[0] * factor, pair[1] * factor};
    if (finds_output_pairs())
      return hw::store(prepared.output_pairs.element(i, j), pack_word<T>(scaled));
    shared.weights.store_pair({}, i, j, scaled);
    if (all_key_pairs == nullptr) return;
    float* const saved = all_key_pairs + (std::int64_t{blockIdx.x} * kChunk + i) * kChunk + j;
    hw::store(saved, uint2{__float_as_uint(pair[0]), __float_as_uint(pair[1])});
  });
  __syncthreads();
  if (threadIdx.x < kChunk && invert_column(shared.weights, prepared.inverse) > kMaxColumnSquares) {
    atomicAdd(shared.ill_conditioned, 1);
  }
}

}  // namespace amaxis::cuda
