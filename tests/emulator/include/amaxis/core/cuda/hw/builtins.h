// Emulated: the CUDA language, for the host compiler. Add a builtin here when a kernel needs it.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "emulator/intrinsics.h"
#include "emulator/sync.h"

// Blocks run one at a time, so one static copy is the block's shared memory. In thread-local
// storage the scheduler can find it and fill it with NaN; the sanitizers watch only plain statics.
#undef __shared__
#ifdef AMAXIS_EMULATOR_SANITIZED
#define __shared__ static
#else
#define __shared__ static __thread
#endif

#define __launch_bounds__(...)

// __noinline__ itself cannot be a macro: the standard library uses it as an attribute name.
#define AMAXIS_NOINLINE __attribute__((noinline))

namespace amaxis::cuda::hw {

inline void* dynamic_shared() {
  return emulator::dynamic_shared_memory();
}

inline unsigned fresh_thread_index() {
  return threadIdx.x;
}

inline float exp2(float x) {
  return x < -126.0f ? 0.0f : exp2f(x);
}

inline float max_keeping_nan(float a, float b) {
  if (isnan(a) || isnan(b)) return __uint_as_float(0x7FFFFFFF);
  return a > b || (a == b && !std::signbit(a)) ? a : b;
}

}  // namespace amaxis::cuda::hw
