// Copies of contiguous bytes to shared memory by the tensor memory accelerator of 9.0.
#pragma once

#include "amaxis/core/cuda/hw/barrier.h"

namespace amaxis::cuda::hw {

// One thread starts the copy, whose bytes count towards `barrier`. Both addresses and `bytes` are
// multiples of 16.
__device__ __forceinline__ void load_bytes(void* shared, const void* global, int bytes,
                                           Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(bytes),
        "r"(shared_address(&barrier))
      : "memory");
}

}  // namespace amaxis::cuda::hw
