// Emulated: the destination holds NaN until the box lands. The thread that starts the copy writes
// that NaN, so ThreadSanitizer sees a buffer that was released too early.
#pragma once

#include <cuda.h>

#include "amaxis/core/cuda/hw/barrier.h"

namespace amaxis::cuda::hw {

AMAXIS_NOINLINE inline void load_box(void* shared, const CUtensorMap& map, int4 corner,
                                     Barrier& barrier) {
  const size_t words = emulator::box_bytes(map) / sizeof(uint64_t);
  for (size_t i = 0; i < words; ++i) {
    static_cast<volatile uint64_t*>(shared)[i] = ~uint64_t{0};
  }
  emulator::start_box(shared, map, corner, barrier.state);
}

}  // namespace amaxis::cuda::hw
