// FP32, FP16 and BF16 elements to and from float registers, one at a time or 16 bytes at a time.
#pragma once

#include <cstdint>
#include <type_traits>

#include "amaxis/core/cuda/hw/builtins.h"
#include "amaxis/core/cuda/hw/memory.h"

namespace amaxis::cuda {

inline constexpr int kVectorBytes = 16;

// Elements in one 16-byte access.
template <class T>
inline constexpr int kVectorWidth = kVectorBytes / static_cast<int>(sizeof(T));

__host__ __device__ inline bool is_vector_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kVectorBytes == 0;
}

__device__ __forceinline__ float to_float(float value) {
  return value;
}

__device__ __forceinline__ float to_float(__half value) {
  return __half2float(value);
}

__device__ __forceinline__ float to_float(__nv_bfloat16 value) {
  return __bfloat162float(value);
}

// Rounds to nearest even.
template <class T>
__device__ __forceinline__ T from_float(float value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(value);
  } else {
    static_assert(std::is_same_v<T, float>);
    return value;
  }
}

// Writes the one or two elements of a 32-bit word.
template <class T>
__device__ __forceinline__ void unpack_word(uint32_t word, float* values) {
  if constexpr (std::is_same_v<T, __half>) {
    values[0] = __half2float(__half_raw{static_cast<uint16_t>(word)});
    values[1] = __half2float(__half_raw{static_cast<uint16_t>(word >> 16)});
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    values[0] = __uint_as_float(word << 16);
    values[1] = __uint_as_float(word & 0xFFFF0000u);
  } else {
    static_assert(std::is_same_v<T, float>);
    values[0] = __uint_as_float(word);
  }
}

template <class T>
__device__ __forceinline__ uint32_t pack_word(const float* values) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2_raw pair = __floats2half2_rn(values[0], values[1]);
    return pair.x | (static_cast<uint32_t>(pair.y) << 16);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(values[0], values[1]);
    return pair.x | (static_cast<uint32_t>(pair.y) << 16);
  } else {
    static_assert(std::is_same_v<T, float>);
    return __float_as_uint(values[0]);
  }
}

// Writes kVectorWidth<T> values.
template <class T>
__device__ __forceinline__ void unpack_vector(uint4 words, float* values) {
  constexpr int kPerWord = kVectorWidth<T> / 4;
  unpack_word<T>(words.x, values);
  unpack_word<T>(words.y, values + kPerWord);
  unpack_word<T>(words.z, values + 2 * kPerWord);
  unpack_word<T>(words.w, values + 3 * kPerWord);
}

template <class T>
__device__ __forceinline__ uint4 pack_vector(const float* values) {
  constexpr int kPerWord = kVectorWidth<T> / 4;
  return {pack_word<T>(values), pack_word<T>(values + kPerWord),
          pack_word<T>(values + 2 * kPerWord), pack_word<T>(values + 3 * kPerWord)};
}

// N consecutive elements. N is 1, at any alignment, or a multiple of kVectorWidth<T> (8 suits
// every type) at a 16-byte aligned address. So one kernel template serves both cases.
template <class T, int N>
__device__ __forceinline__ void load_floats(const T* source, float (&values)[N]) {
  if constexpr (N == 1) {
    values[0] = to_float(*source);
  } else {
    static_assert(N % kVectorWidth<T> == 0);
#pragma unroll
    for (int i = 0; i < N; i += kVectorWidth<T>) {
      unpack_vector<T>(hw::load<uint4>(source + i), values + i);
    }
  }
}

template <class T, int N>
__device__ __forceinline__ void store_floats(T* destination, const float (&values)[N]) {
  if constexpr (N == 1) {
    *destination = from_float<T>(values[0]);
  } else {
    static_assert(N % kVectorWidth<T> == 0);
#pragma unroll
    for (int i = 0; i < N; i += kVectorWidth<T>) {
      hw::store(destination + i, pack_vector<T>(values + i));
    }
  }
}

}  // namespace amaxis::cuda
