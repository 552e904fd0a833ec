#pragma once

#include <bit>
#include <cstdint>

#include "amaxis/core/internal/portable.h"

namespace amaxis {

/// The first index from 0 to `count` where `holds` is true. It must stay true from there on.
template <typename Index, typename Predicate>
AMAXIS_PORTABLE Index first_where(Index count, const Predicate& holds) {
  Index low = 0;
  while (low < count) {
    const Index middle = low + (count - low) / 2;
    if (holds(middle)) {
      count = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

/// Division of numbers below 2^31 by one that is known ahead, as a multiplication.
class Divider {
 public:
  Divider() = default;
  explicit Divider(int divisor)
      : divisor_(divisor),
        shift_(31 + std::bit_width(static_cast<unsigned>(divisor - 1))),
        multiplier_(static_cast<std::uint32_t>(ceil_div(std::int64_t{1} << shift_, divisor))) {}

  AMAXIS_PORTABLE int divisor() const { return divisor_; }
  AMAXIS_PORTABLE int quotient(int value) const {
    return static_cast<int>(std::uint64_t{multiplier_} * static_cast<unsigned>(value) >> shift_);
  }
  AMAXIS_PORTABLE int remainder(int value) const { return value - quotient(value) * divisor_; }

 private:
  int divisor_ = 1;
  int shift_ = 0;
  std::uint32_t multiplier_ = 1;
};

/// A tile of one sequence. Past the sequence's end it is a spare one, with nothing to do.
struct TileIndex {
  std::int64_t sequence;
  int tile;
};

/// How tokens divide into sequences, as kernels see it: packed, or a plain batch.
struct Sequences {
  const std::int64_t* offsets = nullptr;  // [count + 1] on the device; null for a plain batch
  std::int64_t count = 0;
  std::int64_t tokens = 0;   // in all
  std::int64_t longest = 0;  // in a plain batch, every sequence's length

  /// Counting through all sequences.
  AMAXIS_PORTABLE std::int64_t first_token(std::int64_t sequence) const {
    return offsets != nullptr ? offsets[sequence] : sequence * longest;
  }
  AMAXIS_PORTABLE int length(std::int64_t sequence) const {
    return static_cast<int>(first_token(sequence + 1) - first_token(sequence));
  }

  // Each sequence is cut into tiles of `size` rows, a token having `rows_per_token`. Packed ones
  // get up to one spare tile each, so that numbering them takes no table and no lengths on the
  // host.
  AMAXIS_PORTABLE std::int64_t first_tile(std::int64_t sequence, int size,
                                          int rows_per_token = 1) const {
    if (offsets == nullptr) return sequence * ceil_div(longest * rows_per_token, size);
    return offsets[sequence] * rows_per_token / size + sequence;
  }
  AMAXIS_PORTABLE std::int64_t tiles(int size, int rows_per_token = 1) const {
    if (offsets == nullptr) return first_tile(count, size, rows_per_token);
    return tokens == 0 ? 0 : tokens * rows_per_token / size + count;
  }
  AMAXIS_PORTABLE TileIndex find_tile(std::int64_t index, int size, int rows_per_token = 1) const {
    const auto ends_after = [&](std::int64_t sequence) {
      return first_tile(sequence + 1, size, rows_per_token) > index;
    };
    const std::int64_t sequence = offsets == nullptr ? index / first_tile(1, size, rows_per_token)
                                                     : first_where(count - 1, ends_after);
    return {sequence, static_cast<int>(index - first_tile(sequence, size, rows_per_token))};
  }
};

}  // namespace amaxis
