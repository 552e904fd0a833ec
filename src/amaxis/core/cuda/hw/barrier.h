// How the warps of a block with different roles wait for each other. Needs compute capability 9.0.
#pragma once

#include <cstdint>

#include "amaxis/core/cuda/hw/builtins.h"

namespace amaxis::cuda::hw {

// An mbarrier, in dynamic shared memory. A phase ends when all its arrivals and bytes have come.
struct Barrier {
  uint64_t state;
};

__device__ __forceinline__ uint32_t shared_address(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

// Makes this thread's earlier writes to shared memory visible to TMA and wgmma.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
}

// By one thread, followed by fence_async_proxy() and __syncthreads().
__device__ __forceinline__ void initialize(Barrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
               :
               : "r"(shared_address(&barrier)), "r"(arrivals)
               : "memory");
}

__device__ __forceinline__ void arrive(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
               :
               : "r"(shared_address(&barrier))
               : "memory");
}

// Must come before the phase's last arrival.
__device__ __forceinline__ void expect_bytes(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;"
               :
               : "r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}

// Waits for the end of a phase whose number has this parity. On a new barrier, 1 does not wait.
__device__ __forceinline__ void wait(Barrier& barrier, int parity) {
  asm volatile(
      "{ .reg .pred ended;\n"
      "  again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "  @!ended bra again; }"
      :
      : "r"(shared_address(&barrier)), "r"(parity)
      : "memory");
}

// A barrier of `threads` threads in whole warps. `name` is 1 to 15; __syncthreads has 0.
__device__ __forceinline__ void sync_named(int name, int threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(name), "r"(threads) : "memory");
}

// Counts towards such a barrier without waiting.
__device__ __forceinline__ void arrive_named(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(name), "r"(threads) : "memory");
}

}  // namespace amaxis::cuda::hw
