// A scan carries a state, or its gradient, through a sequence's chunks. Columns of the state do not
// mix, so four warps take a slice of them, and a warp 16. All matrices are held transposed, with
// those columns as their rows: then each product's result is the next one's first operand, without
// leaving registers.
#pragma once

#include "amaxis/linear_attention/cuda/chunk_tiles.h"

namespace amaxis::cuda {

template <class T>
using TokenSlice = SharedTile<T, kChunk, kSlice>;
using TokenTile = WarpTile<16, kChunk>;

__device__ __forceinline__ int column_in_slice() {
  return 16 * warp_index() % kSlice;
}
__device__ __forceinline__ int first_state_column() {
  return blockIdx.y * kSlice + 16 * warp_index();
}

// Calls visit(value, element) with the elements of FP32 rows, `stride` apart, that exist.
template <class Tile, class Visit>
__device__ __forceinline__ void for_each_in_memory(Tile& tile, float* first, std::int64_t stride,
                                                   int rows, int width, Visit visit) {
  unrolled<Tile::kHeld>([&](int held) {
    const int row = Tile::column_of(held);
    const int column = first_state_column() + Tile::row_of(held);
    if (row < rows && column < width) visit(tile[held], first[row * stride + column]);
  });
}

template <int Keys>
struct ScanState : WarpTile<16, Keys> {
  // An absent tensor reads as zeros, and is not written.
  __device__ __forceinline__ void fetch(const Heads& from, Place first, int channels) {
    if (!from) return;
    for_each_in_memory(*this, from.at<float>(first), from.head_stride, channels, from.width,
                       [](float& value, const float& element) { value = element; });
  }
  __device__ __forceinline__ void deliver(const Heads& to, Place first, int channels,
                                          bool adds = false) {
    if (!to) return;
    for_each_in_memory(
        *this, to.at<float>(first), to.head_stride, channels, to.width,
        [&](float value, float& element) { element = adds ? element + value : value; });
  }
};

template <class Tile>
__device__ __forceinline__ void scale_columns(Tile& tile, const float* factors) {
  unrolled<Tile::kHeld>([&](int held) { tile[held] *= factors[Tile::column_of(held)]; });
}

// Passes the warp's outputs through its own columns of `tokens`, to write them 16 bytes at a time.
template <class T>
__device__ __forceinline__ void deliver_outputs(TokenTile& out, TokenSlice<T>& tokens,
                                                const Heads& to, const Chunk& chunk) {
  unrolled<TokenTile::kHeld>([&](int held) {
    const Corner corner{8u * (held / 2 % TokenTile::kHeldPairs),
                        column_in_slice() + 8u * TokenTile::held_row(held)};
    *tokens.at(corner, TokenTile::column(0) + held % 2, TokenTile::row(0)) =
        from_float<T>(out[held]);
  });
  __syncwarp();
  const int column = lane_index() % 2 * kGroupWidth;
  for (int token = lane_index() / 2;
       token < chunk.tokens && first_state_column() + column < to.width; token += kWarpSize / 2) {
    hw::store(to.at<T>(chunk.place(token)) + first_state_column() + column,
              hw::load<uint4>(tokens.element(token, column_in_slice() + column)));
  }
}

__device__ __forceinline__ void deliver_du(TokenTile& du, const Heads& to, const Chunk& chunk) {
  for_each_in_memory(du, to.at<float>(chunk.place(0)), to.token_stride, chunk.tokens, to.width,
                     [](float value, float& element) { element = value; });
}

}  // namespace amaxis::cuda
