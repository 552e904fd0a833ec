// Emulated: a copy lands only at its wait, and its destination holds NaN until then.
#pragma once

#include "amaxis/core/cuda/hw/memory.h"
#include "emulator/matrix_units.h"

namespace amaxis::cuda::hw {

AMAXIS_NOINLINE inline void copy_async(void* shared, const void* global, bool present) {
  store(shared, uint4{~0u, ~0u, ~0u, ~0u});
  emulator::queue_copy({shared, present ? global : nullptr});
}

inline void commit_copies() {
  emulator::commit_queued_copies();
}

template <int Pending>
AMAXIS_NOINLINE void wait_for_copies() {
  for (emulator::AsyncCopy copy{}; emulator::take_due_copy(Pending, copy);) {
    store(copy.shared, copy.global != nullptr ? load_once(copy.global) : uint4{});
  }
}

}  // namespace amaxis::cuda::hw
