#pragma once

// The optimizer's kernels work on many tensors at once. Each tensor is cut into chunks, numbered
// across all of them, and one task or block takes one chunk.

#include <cstdint>

#include "amaxis/core/internal/matrix.h"

namespace amaxis {

constexpr std::int64_t kChunkElements = 1 << 14;

/// A contiguous tensor of any float type, not empty.
struct ChunkedTensor {
  void* data;
  DType dtype;
  std::int64_t elements;
  std::int64_t first_chunk;

  AMAXIS_PORTABLE std::int64_t end_chunk() const {
    return first_chunk + ceil_div(elements, kChunkElements);
  }
  AMAXIS_PORTABLE std::int64_t offset_of(std::int64_t chunk) const {
    return (chunk - first_chunk) * kChunkElements;
  }

  /// One chunk, as a single row.
  AMAXIS_PORTABLE Matrix row_of(std::int64_t chunk) const {
    const std::int64_t offset = offset_of(chunk);
    const std::int64_t left = elements - offset;
    const std::int64_t length = left < kChunkElements ? left : kChunkElements;
    char* start = static_cast<char*>(data) + offset * (dtype == DType::f32 ? 4 : 2);
    return {start, dtype, 1, length, kChunkElements};
  }
};

/// The index of the tensor that holds `chunk`. `Entry` is or extends ChunkedTensor.
template <typename Entry>
AMAXIS_PORTABLE std::int64_t owner_of(std::int64_t chunk, const Entry* entries,
                                      std::int64_t count) {
  std::int64_t low = 0;
  while (count > 1) {
    const std::int64_t half = count / 2;
    if (entries[low + half].first_chunk <= chunk) low += half;
    count -= half;
  }
  return low;
}

}  // namespace amaxis
