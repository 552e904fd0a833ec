#pragma once

#include <cstddef>

#include "amaxis/core/cuda/hw/builtins.h"

namespace amaxis::cuda::hw {

// Whether 9.0a is among the targets. For any other, a Hopper kernel is compiled as a trap.
inline constexpr bool kHasHopperCode = AMAXIS_WITH_HOPPER;

template <class... Params>
cudaError_t launch(void (*kernel)(Params...), dim3 grid, dim3 block, size_t shared_bytes,
                   cudaStream_t stream, Params... args) {
  void* addresses[] = {static_cast<void*>(&args)..., nullptr};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), grid, block, addresses,
                          shared_bytes, stream);
}

// Only the first `bytes` of an allocation may be used from now on, and their contents are stale.
// A GPU has no use for this; the emulator checks it.
inline void note_usable_bytes(void* /*allocation*/, size_t /*bytes*/) {}

}  // namespace amaxis::cuda::hw
