#pragma once

#include <cstdint>
#include <cstring>

// Marks arithmetic that host code and CUDA kernels share, so that they cannot drift apart.
#ifdef __CUDACC__
#define AMAXIS_PORTABLE __host__ __device__ inline
#else
#define AMAXIS_PORTABLE inline
#endif

namespace amaxis {

AMAXIS_PORTABLE constexpr std::int64_t ceil_div(std::int64_t value, std::int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

AMAXIS_PORTABLE constexpr std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

AMAXIS_PORTABLE std::uint32_t bits_of(float value) {
  std::uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

AMAXIS_PORTABLE float float_of(std::uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// FP32 fields. Without the sign, bits order as the values do, with NaN above infinity.
constexpr std::uint32_t kMagnitudeMask = 0x7FFFFFFF;
constexpr std::uint32_t kInfinityBits = 0x7F800000;
constexpr std::uint32_t kNanBits = 0x7FC00000;

}  // namespace amaxis
