// Transposes a tile of codes through shared memory, so that the writes are coalesced too.
#pragma once

#include <cstdint>

#include "amaxis/fp8/cuda/tile.h"

namespace amaxis::cuda {

// Four rows of four bytes become four columns.
__device__ __forceinline__ Words<4> transpose_bytes(std::uint32_t row0, std::uint32_t row1,
                                                    std::uint32_t row2, std::uint32_t row3) {
  const std::uint32_t left01 = __byte_perm(row0, row1, 0x5140);
  const std::uint32_t left23 = __byte_perm(row2, row3, 0x5140);
  const std::uint32_t right01 = __byte_perm(row0, row1, 0x7362);
  const std::uint32_t right23 = __byte_perm(row2, row3, 0x7362);
  return {{__byte_perm(left01, left23, 0x5410), __byte_perm(left01, left23, 0x7632),
           __byte_perm(right01, right23, 0x5410), __byte_perm(right01, right23, 0x7632)}};
}

// For patches of 4N codes a row. Each of the tile's columns is a line of 128 bytes here, in which a
// patch fills one 8-byte slot. Patches side by side would all hit the same banks, so a slot's index
// is XORed with the patch's position across the tile.
template <int N>
class TransposedTile {
 public:
  // The whole block calls this, with the codes of its patches.
  __device__ __forceinline__ void store(const Plane& transposed, Corner tile,
                                        const Patch<N>& codes) {
    scatter(codes);
    __syncthreads();
    write_lines(transposed, tile);
    __syncthreads();
  }

 private:
  static constexpr int kWidth = 4 * N;
  static constexpr int kLines = kPatchesPerSide * kWidth;
  static constexpr int kVectorsPerLine = kTileRows / 16;
  static constexpr int kLinesPerPass = kTileThreads / kVectorsPerLine;

  __device__ __forceinline__ void scatter(const Patch<N>& codes) {
    const unsigned across = threadIdx.x % kPatchesPerSide;
    const unsigned slot = (threadIdx.x / kPatchesPerSide) ^ across;
#pragma unroll
    for (int word = 0; word < N; ++word) {
      const auto row = [&](int i) { return codes.rows[i].word[word]; };
      const Words<4> top = transpose_bytes(row(0), row(1), row(2), row(3));
      const Words<4> bottom = transpose_bytes(row(4), row(5), row(6), row(7));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        hw::store(&slots_[across * kWidth + 4 * word + i][slot],
                  Words<2>{{top.word[i], bottom.word[i]}});
      }
    }
  }

  // Two neighbouring slots in one read; the XOR may have swapped them.
  __device__ __forceinline__ Words<4> read_vector(unsigned line, unsigned vector) const {
    const unsigned slot = (2 * vector) ^ (line / kWidth);
    const auto pair = hw::load<Words<4>>(&slots_[line][slot & ~1u]);
    if (slot % 2 == 0) return pair;
    return {{pair.word[2], pair.word[3], pair.word[0], pair.word[1]}};
  }

  __device__ __forceinline__ void write_lines(const Plane& transposed, Corner tile) const {
    const unsigned vector = threadIdx.x % kVectorsPerLine;
    const std::int64_t byte = tile.row + 16 * vector;
    const bool whole =
        transposed.is_aligned(16) && transposed.remaining(tile.column + kLines - 1, byte) >= 16;
#pragma unroll
    for (int pass = 0; pass < kLines / kLinesPerPass; ++pass) {
      const unsigned line = pass * kLinesPerPass + threadIdx.x / kVectorsPerLine;
      const std::int64_t row = tile.column + line;
      if (whole) {
        hw::store(transposed.at(row, byte), read_vector(line, vector));
      } else if (const std::int64_t count = transposed.remaining(row, byte); count > 0) {
        store_bytes(transposed.at(row, byte), count, read_vector(line, vector));
      }
    }
  }

  alignas(16) Words<2> slots_[kLines][kPatchesPerSide];
};

}  // namespace amaxis::cuda
