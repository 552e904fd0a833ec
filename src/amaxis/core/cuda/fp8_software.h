// The saturating FP8 conversion for cards without the instruction (compute capability 8.0).
#pragma once

#include <cstdint>

#include "amaxis/core/cuda/hw/builtins.h"

namespace amaxis::cuda {

struct E4M3Layout {
  static constexpr int kMantissaBits = 3;
  static constexpr float kSmallestNormal = 0x1p-6f;
  static constexpr float kLargest = 448.0f;
};

struct E5M2Layout {
  static constexpr int kMantissaBits = 2;
  static constexpr float kSmallestNormal = 0x1p-14f;
  static constexpr float kLargest = 57344.0f;
};

template <class Layout>
__device__ __forceinline__ uint32_t software_fp8(float value) {
  constexpr int kDroppedBits = 23 - Layout::kMantissaBits;
  constexpr uint32_t kExponentMask = 0x7F800000;
  const float magnitude = fminf(fabsf(value), Layout::kLargest);
  const uint32_t binade =
      __float_as_uint(fmaxf(magnitude, Layout::kSmallestNormal)) & kExponentMask;

  // One ulp of `anchor` is one FP8 step in this binade, so the sum rounds to nearest even and its
  // low bits count steps from zero. A count that reaches the next binade carries into the exponent.
  const uint32_t anchor = binade + (kDroppedBits << 23);
  const uint32_t steps = __float_as_uint(__fadd_rn(magnitude, __uint_as_float(anchor))) - anchor;
  const uint32_t code =
      ((binade - __float_as_uint(Layout::kSmallestNormal)) >> kDroppedBits) + steps;
  return isnan(value) ? 0x7F : code | ((__float_as_uint(value) >> 24) & 0x80);
}

template <class Layout>
__device__ __forceinline__ uint16_t software_fp8_pair(float low, float high) {
  return static_cast<uint16_t>(software_fp8<Layout>(low) | (software_fp8<Layout>(high) << 8));
}

}  // namespace amaxis::cuda
