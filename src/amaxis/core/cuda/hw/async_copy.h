// Copies from global to shared memory that a thread starts and later waits for. Other threads see
// the data after that wait and a barrier.
#pragma once

#include <cstdint>

#include "amaxis/core/cuda/hw/builtins.h"

namespace amaxis::cuda::hw {

// 16 aligned bytes. Unless `present`, it writes zeros and reads nothing.
__device__ __forceinline__ void copy_async(void* shared, const void* global, bool present) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.b32 absent, %2, 0;"
      "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }"
      :
      : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(shared))),
        "l"(__cvta_generic_to_global(global)), "r"(static_cast<int>(present)));
}

// Closes a group of this thread's copies, which may be empty.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;");
}

// Waits for all but the newest `Pending` groups.
template <int Pending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(Pending) : "memory");
}

}  // namespace amaxis::cuda::hw
