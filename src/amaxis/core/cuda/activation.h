// Activation functions on the fast exponential and division. All keep NaN.
#pragma once

#include "amaxis/core/cuda/hw/builtins.h"

namespace amaxis::cuda {

__device__ __forceinline__ float sigmoid(float x) {
  return __fdividef(1.0f, 1.0f + __expf(-x));
}

__device__ __forceinline__ float silu(float x) {
  return x * sigmoid(x);
}

// The derivative of SiLU at x, given sigmoid(x).
__device__ __forceinline__ float silu_slope(float x, float sigmoid_x) {
  return sigmoid_x * (1.0f + x * (1.0f - sigmoid_x));
}

}  // namespace amaxis::cuda
