// Elementary functions of FP32 vectors. All keep NaN. Included once per Highway target.
#if defined(AMAXIS_CORE_CPU_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef AMAXIS_CORE_CPU_MATH_INL_H
#undef AMAXIS_CORE_CPU_MATH_INL_H
#else
#define AMAXIS_CORE_CPU_MATH_INL_H
#endif

#include "amaxis/core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace amaxis::cpu::HWY_NAMESPACE {

/// e^x within a relative 3e-7. Exactly 1 at 0, and exactly 0 from -86.9 down to -infinity, where
/// the true value is under 2e-38. It overflows to infinity as the true value does.
HWY_INLINE Floats exp(Floats x) {
  // x = n ln 2 + r. Adding the rounder leaves the integer n, plus 126, in the sum's last bits.
  constexpr float kRounder = 0x1.8p23f + 126;
  constexpr float kLog2E = 1.44269504f;
  constexpr float kLn2High = 0x1.63p-1f;  // few bits, so that its product with n is exact
  constexpr float kLn2Low = static_cast<float>(0.6931471805599453 - kLn2High);
  const Floats rounded = hn::MulAdd(x, splat(kLog2E), splat(kRounder));
  const Floats n = rounded - splat(kRounder);
  const Floats r = hn::NegMulAdd(n, splat(kLn2Low), hn::NegMulAdd(n, splat(kLn2High), x));

  // A minimax fit of e^r on |r| <= ln 2 / 2. It is doubled and 2^n halved, because n reaches 128.
  constexpr float kFit[] = {0.00829028338f, 0.0418980978f, 0.166676372f,
                            0.499991477f,   0.999999702f,  1.0f};
  Floats doubled = splat(2 * kFit[0]);
#pragma GCC unroll 5
  for (int term = 1; term < 6; ++term) {
    doubled = hn::MulAdd(doubled, r, splat(2 * kFit[term]));
  }
  const Floats result = doubled * as_floats(hn::ShiftLeft<23>(as_bits(rounded)));

  const Floats infinity = as_floats(splat_bits(kInfinityBits));
  return hn::IfThenElse(x > splat(89.0f), infinity, hn::IfThenZeroElse(x < splat(-86.9f), result));
}

/// 2^x for x up to 127, within a relative 3e-7, in fewer steps than exp(). Exactly 1 at 0, and
/// exactly 0 below -100, so that products with the result are not subnormal and slow.
HWY_INLINE Floats exp2_of_small(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves the biased exponent in the last bits
  constexpr float kFit[] = {0.00132646771f, 0.00967155154f, 0.0555073408f,
                            0.240222412f,   0.693146974f,   1.0f};
  const Floats rounded = x + splat(kRounder);
  const Floats fraction = x - (rounded - splat(kRounder));
  Floats power = splat(kFit[0]);
#pragma GCC unroll 5
  for (int term = 1; term < 6; ++term) {
    power = hn::MulAdd(power, fraction, splat(kFit[term]));
  }
  const Floats result = power * as_floats(hn::ShiftLeft<23>(as_bits(rounded)));
  return hn::IfThenZeroElse(x < splat(-100.0f), result);
}

HWY_INLINE Floats sigmoid(Floats x) {
  return splat(1.0f) / (splat(1.0f) + exp(hn::Neg(x)));
}

HWY_INLINE Floats silu(Floats x) {
  return x / (splat(1.0f) + exp(hn::Neg(x)));
}

/// The derivative of SiLU at x, given sigmoid(x).
HWY_INLINE Floats silu_slope(Floats x, Floats sigmoid_x) {
  return sigmoid_x * hn::MulAdd(x, splat(1.0f) - sigmoid_x, splat(1.0f));
}

}  // namespace amaxis::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
