// Emulated as hw/tma.h is: the destination holds NaN until the bytes land.
#pragma once

#include "amaxis/core/cuda/hw/barrier.h"

namespace amaxis::cuda::hw {

AMAXIS_NOINLINE inline void load_bytes(void* shared, const void* global, int bytes,
                                       Barrier& barrier) {
  for (size_t i = 0; i < bytes / sizeof(uint64_t); ++i) {
    // Read in the sanitizers' sight, which the copy itself is not.
    [[maybe_unused]] const uint64_t word = static_cast<const volatile uint64_t*>(global)[i];
    static_cast<volatile uint64_t*>(shared)[i] = ~uint64_t{0};
  }
  emulator::start_bytes(shared, global, bytes, barrier.state);
}

}  // namespace amaxis::cuda::hw
