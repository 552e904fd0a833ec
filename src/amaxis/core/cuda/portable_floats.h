// What code that is written once for both back ends may do with `Floats`: here a thread's single
// float, and in core/cpu/portable_floats-inl.h a vector.
#pragma once

#include "amaxis/core/cuda/activation.h"
#include "amaxis/core/cuda/rows.h"
#include "amaxis/core/internal/heads.h"

// Marks a function of such code.
#define AMAXIS_STEP __device__ inline

namespace amaxis::cuda::portable {

using Floats = float;

__device__ __forceinline__ Floats splat(float value) {
  return value;
}
__device__ __forceinline__ Floats load(const float* from) {
  return *from;
}
__device__ __forceinline__ void store(Floats value, float* to) {
  *to = value;
}
__device__ __forceinline__ Floats multiply_add(Floats first, Floats second, Floats sum) {
  return first * second + sum;
}
__device__ __forceinline__ Floats exp(Floats x) {
  return expf(x);
}

// log(1 + e^x)
__device__ __forceinline__ Floats softplus(Floats x) {
  return fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x)));
}

// Past the row's end these read zero and write nothing.
__device__ __forceinline__ Floats fetch(const Matrix& from, std::int64_t row, std::int64_t column) {
  return column < from.columns ? load_group<1>(from, row, column)[0] : 0.0f;
}
__device__ __forceinline__ void deliver(Floats value, const Destination& to, std::int64_t row,
                                        std::int64_t column) {
  if (column < to.matrix.columns) emit(Group<1>{{value}}, to, row, column);
}

__device__ __forceinline__ Floats fetch_one(const Matrix& from, std::int64_t row,
                                            std::int64_t column) {
  return fetch(from, row, column);
}

__device__ __forceinline__ Floats fetch(const Heads& from, Place place, int column) {
  return fetch(from.row(place), 0, column);
}
__device__ __forceinline__ void deliver(Floats value, const Heads& to, Place place, int column) {
  deliver(value, to.destination(place), 0, column);
}

}  // namespace amaxis::cuda::portable
