// Vectors of FP32, loaded from and stored to the float types. Included once per Highway target.
#if defined(AMAXIS_CORE_CPU_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef AMAXIS_CORE_CPU_SIMD_INL_H
#undef AMAXIS_CORE_CPU_SIMD_INL_H
#else
#define AMAXIS_CORE_CPU_SIMD_INL_H
#endif

#include <hwy/highway.h>

#include <cstring>

#include "amaxis/core/cpu/kernel.h"
#include "amaxis/core/internal/codec.h"

HWY_BEFORE_NAMESPACE();
namespace amaxis::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using IntTag = hn::RebindToSigned<FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Ints = hn::Vec<IntTag>;
using HalfWords = hn::Vec<hn::Rebind<std::uint16_t, FloatTag>>;

constexpr FloatTag kFloats;
constexpr IntTag kInts;
constexpr hn::RebindToUnsigned<FloatTag> kWords;
constexpr hn::Rebind<std::uint16_t, FloatTag> kHalfWords;
constexpr hn::Rebind<std::uint8_t, FloatTag> kBytes;
constexpr std::int64_t kLanes = hn::MaxLanes(kFloats);

HWY_INLINE Floats splat(float value) {
  return hn::Set(kFloats, value);
}

HWY_INLINE Ints splat_bits(std::uint32_t bits) {
  return hn::Set(kInts, static_cast<std::int32_t>(bits));
}

/// Lane i holds `first + i * step`. Unlike hn::Iota, it is a constant if its arguments are.
HWY_INLINE Ints counting(std::int32_t first, std::int32_t step = 1) {
  alignas(64) static constexpr std::int32_t kIndices[] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                          8, 9, 10, 11, 12, 13, 14, 15};
  return hn::LoadU(kInts, kIndices) * hn::Set(kInts, step) + hn::Set(kInts, first);
}

HWY_INLINE Ints as_bits(Floats values) {
  return hn::BitCast(kInts, values);
}

HWY_INLINE Floats as_floats(Ints bits) {
  return hn::BitCast(kFloats, bits);
}

HWY_INLINE Ints magnitude_bits(Floats values) {
  return as_bits(values) & splat_bits(kMagnitudeMask);
}

template <int kBits>
HWY_INLINE Ints shift_in_zeros(Ints bits) {
  return hn::BitCast(kInts, hn::ShiftRight<kBits>(hn::BitCast(kWords, bits)));
}

HWY_INLINE float sum_of(Floats values) {
  return hn::GetLane(hn::SumOfLanes(kFloats, values));
}

HWY_INLINE float max_of(Floats values) {
  return hn::GetLane(hn::MaxOfLanes(kFloats, values));
}

/// The lanes of round_magnitude() in codec.h.
template <DType kDType>
HWY_INLINE Ints round_magnitudes(Ints magnitude) {
  constexpr FloatFormat kFormat = format_of(kDType);
  constexpr int kDropped = 23 - kFormat.mantissa_bits;
  constexpr std::uint32_t kSmallestNormal = (128u - kFormat.bias) << 23;
  // Adding 2^kDropped times the value's own power of two rounds it to the format's step, and leaves
  // the rounded significand in the sum's last bits.
  const Ints exponent = hn::Max(magnitude & splat_bits(kInfinityBits), splat_bits(kSmallestNormal));
  const Ints anchor = exponent + splat_bits(kDropped << 23);
  const Ints significand = as_bits(as_floats(magnitude) + as_floats(anchor)) - anchor;
  return significand + hn::ShiftRight<kDropped>(exponent - splat_bits(kSmallestNormal));
}

/// Rounds to BF16, left in the upper half of each lane above unspecified bits.
HWY_INLINE Ints round_to_bf16(Floats values) {
  const Ints bits = as_bits(values);
#if HWY_TARGET == HWY_AVX3
  // The same, in five steps for seven.
  const auto is_odd = hn::TestBit(bits, splat_bits(0x10000));
  const Ints rounded = hn::IfThenElse(is_odd, bits + splat_bits(0x8000), bits + splat_bits(0x7FFF));
  return hn::IfThenElse(hn::RebindMask(kInts, hn::IsNaN(values)), splat_bits(kMagnitudeMask),
                        rounded);
#else
  const Ints odd = hn::ShiftRight<16>(bits) & splat_bits(1);
  const auto is_nan = magnitude_bits(values) > splat_bits(kInfinityBits);
  return hn::IfThenElse(is_nan, splat_bits(kMagnitudeMask), bits + odd + splat_bits(0x7FFF));
#endif
}

HWY_INLINE Ints load_half_words(const void* from) {
  return hn::PromoteTo(kInts, hn::LoadU(kHalfWords, static_cast<const std::uint16_t*>(from)));
}

HWY_INLINE void store_half_words(Ints codes, void* to) {
  hn::StoreU(hn::DemoteTo(kHalfWords, codes), kHalfWords, static_cast<std::uint16_t*>(to));
}

HWY_INLINE Floats widen_f16(HalfWords half_words) {
#if HWY_TARGET == HWY_SSE4
  // Without F16C, Highway's conversion turns infinities and NaN into finite values.
  const Ints codes = hn::PromoteTo(kInts, half_words);
  const Ints sign = hn::ShiftLeft<16>(codes) & splat_bits(~kMagnitudeMask);
  const Ints fields = hn::ShiftLeft<13>(codes & splat_bits(0x7FFF));
  // A subnormal is read as if it had a leading one, which is then subtracted. Scaling an FP32
  // subnormal instead would take a microcode assist.
  const Ints normal = fields + splat_bits(112u << 23);
  const Ints subnormal = as_bits(as_floats(fields + splat_bits(113u << 23)) - splat(0x1p-14f));
  const Ints finite = hn::IfThenElse(fields < splat_bits(1u << 23), subnormal, normal);
  const auto is_special = fields > splat_bits(0x7BFFu << 13);
  return as_floats(sign | hn::IfThenElse(is_special, fields | splat_bits(kInfinityBits), finite));
#else
  return hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, FloatTag>(), half_words));
#endif
}

HWY_INLINE Floats load(const float* from) {
  return hn::LoadU(kFloats, from);
}

HWY_INLINE Floats load(const Bf16* from) {
  return as_floats(hn::ShiftLeft<16>(load_half_words(from)));
}

HWY_INLINE Floats load(const F16* from) {
  return widen_f16(hn::LoadU(kHalfWords, reinterpret_cast<const std::uint16_t*>(from)));
}

/// E5M2 is the upper byte of FP16.
HWY_INLINE Floats load(const E5m2* from) {
  const auto codes = hn::LoadU(kBytes, reinterpret_cast<const std::uint8_t*>(from));
  return widen_f16(hn::ShiftLeft<8>(hn::PromoteTo(kHalfWords, codes)));
}

/// E4M3's fields, placed in FP16's, give its value divided by this, subnormals included.
constexpr float kE4m3Shrinkage = 256.0f;

/// Those FP16 patterns, for as many codes as `halves` has lanes.
template <typename HalfTag>
HWY_INLINE hn::Vec<HalfTag> load_shrunk_f16(HalfTag halves, const E4m3* from) {
  const auto codes =
      hn::LoadU(hn::Rebind<std::int8_t, HalfTag>(), reinterpret_cast<const std::int8_t*>(from));
  const auto extended = hn::BitCast(halves, hn::PromoteTo(hn::RebindToSigned<HalfTag>(), codes));
  // The top exponent bit now repeats the sign. Adding one to the fields flips it only for NaN,
  // whose fields are all ones, so the difference between the two is the bit that belongs there.
  const auto shifted = hn::ShiftLeft<7>(extended);
  const auto carried = shifted + hn::Set(halves, 0x80);
  return shifted ^ (carried & hn::Set(halves, 0x4000));
}

HWY_INLINE Floats load(const E4m3* from) {
  return widen_f16(load_shrunk_f16(kHalfWords, from)) * splat(kE4m3Shrinkage);
}

HWY_INLINE void store(Floats values, float* to) {
  hn::StoreU(values, kFloats, to);
}

HWY_INLINE void store(Floats values, Bf16* to) {
#if HWY_TARGET == HWY_AVX3
  const Ints upper_halves = counting(0x00030001, 0x00040004);
  const __m512i codes = _mm512_permutexvar_epi16(upper_halves.raw, round_to_bf16(values).raw);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_castsi512_si256(codes));
#else
  store_half_words(shift_in_zeros<16>(round_to_bf16(values)), to);
#endif
}

HWY_INLINE void store(Floats values, F16* to) {
  const Ints magnitude = magnitude_bits(values);
  const Ints sign = shift_in_zeros<16>(as_bits(values)) & splat_bits(0x8000);
  const Ints overflow = as_bits(splat(65536.0f));  // rounds to the code of infinity
  const Ints codes = sign | round_magnitudes<DType::f16>(hn::Min(magnitude, overflow));
  const auto is_nan = magnitude > splat_bits(kInfinityBits);
  store_half_words(hn::IfThenElse(is_nan, splat_bits(0x7FFF), codes), to);
}

/// Loads the first `count` lanes and zeros in the rest, touching no memory past them.
template <typename T>
HWY_INLINE Floats load(const T* from, std::int64_t count) {
  if (HWY_LIKELY(count >= kLanes)) return load(from);
  T lanes[kLanes] = {};
  std::memcpy(lanes, from, count * sizeof(T));
  return load(lanes);
}

template <typename T>
HWY_INLINE void store(Floats values, T* to, std::int64_t count) {
  if (HWY_LIKELY(count >= kLanes)) return store(values, to);
  T lanes[kLanes];
  store(values, lanes);
  std::memcpy(to, lanes, count * sizeof(T));
}

/// Stores, or adds to what is there.
template <typename T>
HWY_INLINE void emit(Floats values, T* to, std::int64_t count, bool accumulate) {
  store(accumulate ? values + load(to, count) : values, to, count);
}

/// Calls `body(index, count)` for each vector of `length` elements. `count` is the constant
/// `kLanes` in all calls but the last, so the partial loads above fold away in the main loop.
template <typename Body>
HWY_INLINE void for_each_vector(std::int64_t length, const Body& body) {
  std::int64_t index = 0;
  for (; index + kLanes <= length; index += kLanes) {
    body(index, kLanes);
  }
  if (index < length) body(index, (length - index) % kLanes);
}

}  // namespace amaxis::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
