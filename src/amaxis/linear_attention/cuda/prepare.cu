// One block for each chunk and head makes its `Prepared`.
#include "amaxis/linear_attention/cuda/decays.h"

namespace amaxis::cuda {
namespace {

// Rounding a larger inverse to 16 bits can make the state grow without bound. For unit keys a
// column's squares sum to at most 1 + beta / (2 - beta), so this takes aligned keys and a beta
// over 1.75.
constexpr float kMaxColumnSquares = 8.0f;

template <class T, int Keys>
struct Shared {
  LevelTiles<T, Keys> level;
  Weights<Keys> weights;
  GateSums<Keys> gate_sums;
  float beta[kChunk];
  int* ill_conditioned;  // the stream's mark, here to spare registers
};

// One block row of the key pairs, or in the second half of the warps of the output pairs.
class PairRow {
  using Block = WarpTile<16, 16>;

 public:
  __device__ static bool of_output() { return warp_half() == 1; }

  // Multiplies the blocks for which wanted(block) holds, and calls take(kept, product, i, j).
  template <class T, int Keys, class Wanted, class Take>
  __device__ __forceinline__ void gather(const LevelTiles<T, Keys>& tiles, Wanted wanted,
                                         Take take) {
    unrolled<kTokenBlocks>([&](int block) {
      if (block > token_block() || !wanted(block)) return;
      Block products;
      multiply_add<Keys>(products,
                         rows_of(of_output() ? tiles.q : tiles.k).from(16 * token_block()),
                         rows_of(tiles.k).from(16 * block));
      unrolled<Block::kHeld>([&](int held) {
        take(blocks_[block][held], products[held], 16 * token_block() + Block::row_of(held),
             16 * block + Block::column_of(held));
      });
    });
  }

  // Calls visit(pair, i, j).
  template <class Visit>
  __device__ __forceinline__ void for_each_pair(Visit visit) {
    unrolled<kTokenBlocks>([&](int block) {
      blocks_[block].for_each_pair([&](float(&pair)[2], int row, int column) {
        visit(pair, 16 * token_block() + row, 16 * block + column);
      });
    });
  }

 private:
  Block blocks_[kTokenBlocks];
};

template <class T, int Keys>
__device__ __forceinline__ PairRow find_pairs(const delta::Operands& in, const Chunk& chunk,
                                              const Gates<Keys>& gates, Shared<T, Keys>& shared) {
  PairRow row;
  const bool by_head = !in.per_channel();
  if (by_head) gates.between_pairs(shared.weights);
  shared.level.fill(in, chunk, nullptr);
  const auto undecayed_block = [&](int block) {
    return by_head || (PairRow::of_output() && block == token_block());
  };
  row.gather(shared.level, undecayed_block, [&](float& kept, float product, int i, int j) {
    if (i == j && PairRow::of_output()) kept = product;
    if (i > j && by_head) kept = product * shared.weights.values[i][j];
  });
  for (Level level{1}; !by_head && level.size < kChunk; level.size *= 2) {
    gates.to_borders(level, shared.weights);
    shared.level.fill(in, chunk, &shared.weights);
    row.gather(
        shared.level, [&](int block) { return level.pairs_blocks(token_block(), block); },
        [&](float& kept, float product, int i, int j) {
          if (i > j && level.pairs(i, j)) kept = product;
        });
  }
  return row;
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

template <class T, int Keys>
__global__ void __launch_bounds__(kChunkThreads, 2)
    prepare_kernel(delta::Operands in, Prepared<T, Keys>* all_prepared, float* all_key_pairs) {
  if (delta::is_spare_chunk(in, blockIdx.x)) return;
  const Chunk chunk = delta::find_chunk(in, blockIdx.x);
  auto& shared = shared_as<Shared<T, Keys>>();
  Prepared<T, Keys>& prepared = all_prepared[blockIdx.x];
  const int thread = static_cast<int>(threadIdx.x);
  if (thread == 0) shared.ill_conditioned = in.ill_conditioned + chunk.stream(in);
  if (thread < kChunk) {
    prepared.beta[thread] = shared.beta[thread] =
        thread < chunk.tokens ? *in.beta.at<const float>(chunk.place(thread)) : 0.0f;
  }
  const Gates<Keys> gates(in, chunk, shared.gate_sums);
  if (thread < Keys) prepared.whole_decay[thread] = gates.whole_decay(thread);
  gates.since_start(shared.weights);
  weigh_tokens(prepared.update_reader, in.k, chunk, &shared.weights, -1.0f);
  weigh_tokens(prepared.output_reader, in.q, chunk, &shared.weights, in.scale);
  gates.until_end(shared.weights);
  weigh_tokens(prepared.k_at_end, in.k, chunk, &shared.weights);

  PairRow pairs = find_pairs(in, chunk, gates, shared);
  __syncthreads();
  pairs.for_each_pair([&](const float(&pair)[2], int i, int j) {
    const float factor = PairRow::of_output() ? in.scale : shared.beta[i];
    const float scaled[2] = {pair[0] * factor, pair[1] * factor};
    if (PairRow::of_output())
      return hw::store(prepared.output_pairs.element(i, j), pack_word<T>(scaled));
    shared.weights.store_pair({}, i, j, scaled);
    if (all_key_pairs == nullptr) return;
    float* const saved = all_key_pairs + (std::int64_t{blockIdx.x} * kChunk + i) * kChunk + j;
    hw::store(saved, uint2{__float_as_uint(pair[0]), __float_as_uint(pair[1])});
  });
  __syncthreads();
  if (thread < kChunk && invert_column(shared.weights, prepared.inverse) > kMaxColumnSquares) {
    atomicAdd(shared.ill_conditioned, 1);
  }
}

}  // namespace

Tensor prepare_chunks(Context& ctx, const delta::Operands& in, float* key_pairs) {
  Tensor prepared;
  with_chunk_shape(in, [&]<class T>(T, auto keys) {
    constexpr int kKeys = decltype(keys)::value;
    prepared = Tensor(ctx, DType::u8, {in.chunks(), sizeof(Prepared<T, kKeys>)});
    launch(ctx, in.per_channel() ? "delta_prepare_by_channel" : "delta_prepare_by_head",
           prepare_kernel<T, kKeys>,
           {linear_grid(in.chunks()), kChunkThreads, sizeof(Shared<T, kKeys>)}, in,
           prepared.data<Prepared<T, kKeys>>(), key_pairs);
  });
  return prepared;
}

}  // namespace amaxis::cuda
