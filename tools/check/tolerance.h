#pragma once

// Limits on ‖got - expected‖₂ for generated cases. A result's limit is the sum of its steps'
// limits.

#include <cmath>
#include <cstdint>

#include "amaxis/core/dtype.h"
#include "amaxis/recipe/layer_recipe.h"

namespace amaxis::tools {

enum class Accumulator : std::uint8_t {
  fp32,
  fp8_promoted,  ///< FP8 tensor cores keep about 14 bits, and add to FP32 at intervals
  fp8_fast,      ///< the same without those additions
};

/// `native_fp8` says whether the device has FP8 tensor cores. They do not take two E5M2 operands.
inline Accumulator accumulator_of(bool native_fp8, Strategy strategy, DType a, DType b, bool fast) {
  const bool both_e5m2 = a == DType::e5m2 && b == DType::e5m2;
  if (!native_fp8 || strategy == Strategy::carrier || both_e5m2) return Accumulator::fp32;
  return fast ? Accumulator::fp8_fast : Accumulator::fp8_promoted;
}

/// For sums of `depth` products of random operands, whose norms multiply to `norms`. A sum is about
/// `norms / √depth`. Unbiased rounding loses √depth last places of it; tensor cores truncate, which
/// loses a share of `depth` last places.
inline double product_limit(double norms, std::int64_t depth, Accumulator accumulator) {
  const double root = std::sqrt(static_cast<double>(depth));
  if (accumulator == Accumulator::fp32) return 0x1p-24 * (8 + root / 2) * norms;
  return 0x1p-12 * (accumulator == Accumulator::fp8_fast ? 1 + root / 32 : 1) * norms;
}

/// For one rounding to `dtype` of `elements` values of this norm, subnormal ones included.
inline double rounding_limit(double norm, std::int64_t elements, DType dtype) {
  if (dtype == DType::f16) return 0x1p-11 * norm + 0x1p-25 * std::sqrt(elements);
  return (dtype == DType::bf16 ? 0x1p-8 : 0x1p-24) * norm;
}

/// For attention's results on random inputs. The output, the weights, their gradients and the
/// result are each rounded to `dtype`, which on average loses well under half the most that it can.
inline double attention_limit(double norm, DType dtype) {
  return 0x1p-18 * norm + 2 * rounding_limit(norm, 0, dtype);
}

/// For the delta rule's results on random inputs. About six rounded operands lie on the way to
/// each, and in FP32 a sum of a chunk's terms cancels in part.
inline double delta_rule_limit(double norm, std::int64_t elements, DType dtype) {
  return 0x1p-17 * norm + 3 * rounding_limit(norm, elements, dtype);
}

}  // namespace amaxis::tools
