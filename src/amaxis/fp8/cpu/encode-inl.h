// Vectors of quotients to FP8 codes. Included once per Highway target.
#if defined(AMAXIS_FP8_CPU_ENCODE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef AMAXIS_FP8_CPU_ENCODE_INL_H
#undef AMAXIS_FP8_CPU_ENCODE_INL_H
#else
#define AMAXIS_FP8_CPU_ENCODE_INL_H
#endif

#include "amaxis/core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace amaxis::cpu::HWY_NAMESPACE {

HWY_INLINE std::uint32_t largest_bits(Ints magnitudes) {
  return hn::GetLane(hn::MaxOfLanes(kInts, magnitudes));
}

// round_magnitudes() in fewer steps: the code is the low byte, below unspecified bits.
template <DType kFormat>
HWY_INLINE Ints round_to_low_byte(Ints magnitude) {
  constexpr int kDropped = 23 - format_of(kFormat).mantissa_bits;
  constexpr std::uint32_t kSmallestNormal = (128u - format_of(kFormat).bias) << 23;
  constexpr std::uint32_t kAnchor = kDropped << 23;
  // The anchor's last bits cancel the bias of the exponent that is added to the significand.
  constexpr std::uint32_t kUnbias = -((kSmallestNormal + kAnchor) >> kDropped) & 0xFF;
  static_assert(kUnbias % 2 == 0, "ties must still go to even");
  const Ints exponent = hn::Max(magnitude & splat_bits(kInfinityBits), splat_bits(kSmallestNormal));
  const Floats anchor = as_floats(exponent + splat_bits(kAnchor + kUnbias));
  const Ints sum = as_bits(as_floats(magnitude) + anchor);
  return sum + hn::ShiftRight<kDropped>(sum);
}

// Right wherever the quotient is finite.
template <DType kFormat>
HWY_INLINE Ints encode_finite(Floats values, Ints quotient_bits) {
  const Ints largest = as_bits(splat(format_of(kFormat).largest));
  const Ints codes = round_to_low_byte<kFormat>(hn::Min(quotient_bits, largest));
  return hn::OrAnd(codes, shift_in_zeros<24>(as_bits(values)), splat_bits(0x80));
}

template <DType kFormat>
HWY_INLINE Ints mend_non_finite(Ints codes, Ints quotient_bits) {
  constexpr FloatFormat kFields = format_of(kFormat);
  constexpr bool kHasInfinity = kFields.infinity_code != kFields.nan_code;
  const Ints nan = splat_bits(kFields.nan_code);
  const Ints signed_infinity = (codes & splat_bits(0x80)) | splat_bits(kFields.infinity_code);
  const Ints infinity_bits = splat_bits(kInfinityBits);
  codes =
      hn::IfThenElse(quotient_bits == infinity_bits, kHasInfinity ? signed_infinity : nan, codes);
  return hn::IfThenElse((quotient_bits & splat_bits(kMagnitudeMask)) > infinity_bits, nan, codes);
}

HWY_INLINE void store_codes(Ints codes, std::uint8_t* to, std::int64_t count) {
  const auto bytes = hn::TruncateTo(kBytes, hn::BitCast(kWords, codes));
  if (HWY_LIKELY(count >= kLanes)) return hn::StoreU(bytes, kBytes, to);
  std::uint8_t lanes[kLanes];
  hn::StoreU(bytes, kBytes, lanes);
  std::memcpy(to, lanes, count);
}

// A true division: multiplying by the reciprocal gives other codes at ties.
template <DType kFormat, bool kAllFinite>
HWY_INLINE Ints encode_vector(Floats values, Floats scales) {
  const Ints quotient_bits = as_bits(as_floats(magnitude_bits(values)) / scales);
  const Ints finite = encode_finite<kFormat>(values, quotient_bits);
  return kAllFinite ? finite : mend_non_finite<kFormat>(finite, quotient_bits);
}

}  // namespace amaxis::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
