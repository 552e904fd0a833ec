// x / scale as FP8 codes, bit for bit what encode_fp8 gives, at three multiply-adds an element.
#pragma once

#include <cstdint>

#include "amaxis/core/cuda/hw/fp8_convert.h"
#include "amaxis/core/cuda/vector.h"
#include "amaxis/core/internal/codec.h"
#include "amaxis/fp8/cuda/plane.h"

namespace amaxis::cuda {

// Division by a value that many elements share.
class Divisor {
 public:
  Divisor() = default;
  __device__ explicit Divisor(float scale)
      : scale_(scale),
        reciprocal_(1.0f / scale),
        limit_(scale >= 0x1p-80f && scale <= 0x1p100f ? scale * 0x1p100f : 0.0f) {}

  __device__ float scale() const { return scale_; }

  // Whether divide() serves values up to this magnitude. They must be finite, their quotients far
  // from overflow, and the scale such that no remainder underflows before its code is zero anyway.
  __device__ bool covers(float magnitude) const { return magnitude < limit_; }

  // Multiplying by the rounded reciprocal may miss the last bit, which decides ties. Correcting by
  // the remainder gives the correctly rounded quotient (Markstein). Subtracting an excess, where
  // one could add a shortfall, keeps the sign of zero.
  __device__ __forceinline__ float divide(float x) const {
    const float estimate = __fmul_rn(x, reciprocal_);
    const float excess = __fmaf_rn(estimate, scale_, -x);
    return __fmaf_rn(excess, -reciprocal_, estimate);
  }

 private:
  float scale_;
  float reciprocal_;
  float limit_;
};

// The elements of one 16-byte load.
template <class T>
struct Values {
  __device__ __forceinline__ explicit Values(Words<4> raw) {
    unpack_vector<T>({raw.word[0], raw.word[1], raw.word[2], raw.word[3]}, value);
  }

  // NaN if any is, with its sign bit clear, so results order as unsigned integers.
  __device__ __forceinline__ float amax() const {
    float largest = fabsf(value[0]);
#pragma unroll
    for (int i = 1; i < kVectorWidth<T>; ++i) {
      largest = hw::max_keeping_nan(largest, fabsf(value[i]));
    }
    return largest;
  }

  float value[kVectorWidth<T>];
};

// The codes for one 16-byte load of T.
template <class T>
using Codes = Words<kVectorWidth<T> / 4>;

// The definition itself, for what Divisor does not cover. The hardware's conversion would turn an
// infinity into the largest finite code.
template <class T, DType Format>
__device__ AMAXIS_NOINLINE Codes<T> encode_by_definition(Words<4> raw, float scale) {
  const Values<T> values(raw);
  Codes<T> codes = {};
#pragma unroll
  for (int i = 0; i < kVectorWidth<T>; ++i) {
    const std::uint32_t code = encode_fp8(__fdiv_rn(values.value[i], scale), Format);
    codes.word[i / 4] |= code << (i % 4 * 8);
  }
  return codes;
}

// The codes of `quotient(first)` and the next three, which are finite.
template <DType Format, class Quotient>
__device__ __forceinline__ std::uint32_t encode_word(int first, Quotient quotient) {
  const auto pair = [&](int i) -> std::uint32_t {
    return Format == DType::e4m3 ? hw::to_e4m3_pair(quotient(i), quotient(i + 1))
                                 : hw::to_e5m2_pair(quotient(i), quotient(i + 1));
  };
  return pair(first) | pair(first + 2) << 16;
}

// Encodes one 16-byte load, and raises `amax` to its largest magnitude.
template <class T, DType Format>
__device__ __forceinline__ Codes<T> encode_vector(Words<4> raw, const Divisor& divisor,
                                                  float& amax) {
  const Values<T> values(raw);
  const float largest = values.amax();
  amax = hw::max_keeping_nan(amax, largest);
  if (!divisor.covers(largest)) return encode_by_definition<T, Format>(raw, divisor.scale());
  Codes<T> codes;
#pragma unroll
  for (int i = 0; i < kVectorWidth<T>; i += 4) {
    codes.word[i / 4] =
        encode_word<Format>(i, [&](int j) { return divisor.divide(values.value[j]); });
  }
  return codes;
}

}  // namespace amaxis::cuda
