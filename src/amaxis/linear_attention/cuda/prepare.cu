// One block for each chunk and head makes its `Prepared`.
#include "amaxis/linear_attention/cuda/preparation.h"

namespace amaxis::cuda {
namespace {

// One block row of the key pairs, or in the second half of the warps of the output pairs.
class PairRow {
  using Block = WarpTile<16, 16>;

 public:
  // Multiplies the blocks for which wanted(block) holds, and calls take(kept, product, i, j).
  template <class T, int Keys, class Wanted, class Take>
  __device__ __forceinline__ void gather(const LevelTiles<T, Keys>& tiles, Wanted wanted,
                                         Take take) {
    unrolled<kTokenBlocks>([&](int block) {
      if (block > token_block() || !wanted(block)) return;
      Block products;
      multiply_add<Keys>(products,
                         rows_of(finds_output_pairs() ? tiles.q : tiles.k).from(16 * token_block()),
                         rows_of(tiles.k).from(16 * block));
      unrolled<Block::kHeld>([&](int held) {
        take(blocks_[block][held], products[held], 16 * token_block() + Block::row_of(held),
             16 * block + Block::column_of(held));
      });
    });
  }

  // Calls visit(pair, row in the block, j).
  template <class Visit>
  __device__ __forceinline__ void for_each_pair(Visit visit) {
    unrolled<kTokenBlocks>([&](int block) {
      blocks_[block].for_each_pair(
          [&](float(&pair)[2], int row, int column) { visit(pair, row, 16 * block + column); });
    });
  }

 private:
  Block blocks_[kTokenBlocks];
};

template <class T, int Keys>
__device__ __forceinline__ PairRow find_pairs(const delta::Operands& in, const Chunk& chunk,
                                              const Gates<Keys>& gates,
                                              PreparationTiles<T, Keys>& shared) {
  PairRow row;
  const bool by_head = !in.per_channel();
  if (by_head) gates.between_pairs(shared.weights);
  shared.level.fill(in, chunk, nullptr);
  const auto undecayed_block = [&](int block) {
    return by_head || (finds_output_pairs() && block == token_block());
  };
  row.gather(shared.level, undecayed_block, [&](float& kept, float product, int i, int j) {
    if (i == j && finds_output_pairs()) kept = product;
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

template <class T, int Keys>
__global__ void __launch_bounds__(kChunkThreads, 2)
    prepare_kernel(delta::Operands in, Prepared<T, Keys>* all_prepared, float* all_key_pairs) {
  if (delta::is_spare_chunk(in, blockIdx.x)) return;
  const Chunk chunk = delta::find_chunk(in, blockIdx.x);
  auto& shared = shared_as<PreparationTiles<T, Keys>>();
  Prepared<T, Keys>& prepared = all_prepared[blockIdx.x];
  const Gates<Keys> gates = begin_preparation(in, chunk, shared, prepared);
  gates.since_start(shared.weights);
  weigh_tokens(prepared.update_reader, in.k, chunk, &shared.weights, -1.0f);
  weigh_tokens(prepared.output_reader, in.q, chunk, &shared.weights, in.scale);
  gates.until_end(shared.weights);
  weigh_tokens(prepared.k_at_end, in.k, chunk, &shared.weights);

  PairRow pairs = find_pairs(in, chunk, gates, shared);
  finish_preparation(pairs, in.scale, shared, prepared, all_key_pairs);
}

}  // namespace

Tensor prepare_chunks(Context& ctx, const delta::Operands& in, float* key_pairs) {
  Tensor prepared;
  with_chunk_shape(in, [&]<class T>(T, auto keys) {
    constexpr int kKeys = decltype(keys)::value;
    prepared = Tensor(ctx, DType::u8, {in.chunks(), sizeof(Prepared<T, kKeys>)});
    launch(ctx, in.per_channel() ? "delta_prepare_by_channel" : "delta_prepare_by_head",
           prepare_kernel<T, kKeys>,
           {linear_grid(in.chunks()), kChunkThreads, sizeof(PreparationTiles<T, kKeys>)}, in,
           prepared.data<Prepared<T, kKeys>>(), key_pairs);
  });
  return prepared;
}

}  // namespace amaxis::cuda
