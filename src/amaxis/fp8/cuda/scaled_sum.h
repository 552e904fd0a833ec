#pragma once

#include "amaxis/core/cuda/hw/builtins.h"

namespace amaxis::cuda {

// The smaller scale goes first, as on the CPU, so that no step leaves FP32's range needlessly.
__device__ __forceinline__ float scaled(float sum, float first, float second) {
  const bool in_order = first < second;
  return __fmul_rn(sum * (in_order ? first : second), in_order ? second : first);
}

}  // namespace amaxis::cuda
