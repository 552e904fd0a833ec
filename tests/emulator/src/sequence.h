#pragma once

#include <cstdint>
#include <numeric>

#include "emulator/emulator.h"

namespace amaxis::emulator {

// The numbers below `count`, in the emulator's current order. Shuffles depend only on `seed`.
class Sequence {
 public:
  Sequence(uint64_t count, uint64_t seed) : count_(count) {
    if (order() == Order::kReverse) {
      first_ = step_ = count - 1;
    } else if (order() == Order::kShuffled) {
      const uint64_t random = (seed + 1) * 0x9E3779B97F4A7C15;
      first_ = (random >> 40) % count;
      step_ = ((random >> 16) & 0xFFFFFF) % count;
      while (std::gcd(step_, count) != 1) {
        ++step_;
      }
    }
  }

  // Stops early if `visit` returns false.
  template <class Visit>
  void for_each(Visit visit) const {
    uint64_t value = first_;
    for (uint64_t i = 0; i < count_ && visit(value); ++i) {
      value += step_;
      if (value >= count_) value -= count_;
    }
  }

 private:
  uint64_t count_;
  uint64_t first_ = 0;
  uint64_t step_ = 1;  // coprime to count_, and no larger
};

}  // namespace amaxis::emulator
