// Masks and the running softmax, on vectors of keys. Included once per Highway target.
#if defined(AMAXIS_ATTENTION_CPU_SOFTMAX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef AMAXIS_ATTENTION_CPU_SOFTMAX_INL_H
#undef AMAXIS_ATTENTION_CPU_SOFTMAX_INL_H
#else
#define AMAXIS_ATTENTION_CPU_SOFTMAX_INL_H
#endif

#include <algorithm>
#include <limits>

#include "amaxis/attention/cpu/gather.h"
#include "amaxis/core/cpu/math-inl.h"
#include "amaxis/core/cpu/row-inl.h"
#include "amaxis/core/cpu/words-inl.h"

HWY_BEFORE_NAMESPACE();
namespace amaxis::cpu::HWY_NAMESPACE {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();
constexpr int kVector = kLanes;

#define AMAXIS_SCORE_STEP HWY_INLINE

struct ScoreMath {
  using Values = Floats;

  AMAXIS_SCORE_STEP static Floats all(float value) { return splat(value); }
  AMAXIS_SCORE_STEP static Floats multiply_add(Floats a, Floats b, Floats c) {
    return hn::MulAdd(a, b, c);
  }
  AMAXIS_SCORE_STEP static Floats multiply_subtract(Floats a, Floats b, Floats c) {
    return hn::MulSub(a, b, c);
  }
  AMAXIS_SCORE_STEP static Floats exp2(Floats x) { return exp2_of_small(x); }
  AMAXIS_SCORE_STEP static Floats saturating_exp2(Floats x) {
    return exp2_of_small(hn::Min(x, splat(64.0f)));
  }
  AMAXIS_SCORE_STEP static Floats inverse(Floats x) { return splat(1.0f) / x; }
  AMAXIS_SCORE_STEP static Floats if_below(Floats x, float limit, Floats below, Floats otherwise) {
    return hn::IfThenElse(x < splat(limit), below, otherwise);
  }
};

#include "amaxis/attention/internal/score_transform-inl.h"

#undef AMAXIS_SCORE_STEP

/// Which of the keys from `first` on lie in `visible`.
HWY_INLINE auto lanes_within(Span visible, int first) {
  const Ints keys = counting(first);
  const auto from_begin = keys > splat_bits(visible.begin - 1);
  return hn::RebindMask(kFloats, hn::And(from_begin, keys < splat_bits(visible.end)));
}

/// One row's softmax over the keys so far. Its denominator stays spread over the lanes.
struct alignas(64) RunningSoftmax {
  float denominators[kLanes];
  float max;

  HWY_INLINE void clear() {
    store(splat(0.0f), denominators);
    max = kMinusInfinity;
  }

  /// Makes logits of `count` products in place, masks them, and raises the maximum to cover them,
  /// rescaling the row's weighted `sums`.
  HWY_INLINE void admit(const flash::Operands& in, float* scores, int count, Span visible,
                        float* sums) {
    const float largest = in.softcap
                              ? make_capped_logits(in, scores, count, visible)
                              : make_logits(ScoreTransform<false>(in), scores, count, visible);
    raise_max(largest, sums, in.v.width);
  }

  /// Turns admitted scores into weights, as one row of a left operand.
  template <bool kPairs>
  HWY_INLINE void weigh(const float* scores, int count, Word* weights) {
    const Floats shift = splat(max == kMinusInfinity ? 0.0f : max);
    Floats total = load(denominators);
    for (int key = 0; key < count; key += 2 * kVector) {
      const Floats first = exp2_of_small(load(scores + key) - shift);
      const Floats second = exp2_of_small(load(scores + key + kVector) - shift);
      total += first + second;
      store_left<kPairs>(first, second, weights, key);
    }
    store(total, denominators);
  }

  HWY_INLINE flash::Softmax finished() const { return {max, sum_of(load(denominators))}; }

 private:
  template <bool kMasked, bool kCapped>
  static HWY_INLINE void make_two_vectors(ScoreTransform<kCapped> transform, float* scores, int key,
                                          Span visible, Floats (&largest)[2]) {
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const int first = key + half * kVector;
      Floats score = transform.logit(load(scores + first));
      if constexpr (kMasked) {
        score = hn::IfThenElse(lanes_within(visible, first), score, splat(kMinusInfinity));
      }
      store(score, scores + first);
      largest[half] = hn::Max(largest[half], score);
    }
  }

  // Returns the new maximum.
  template <bool kCapped>
  HWY_INLINE float make_logits(ScoreTransform<kCapped> transform, float* scores, int count,
                               Span visible) const {
    Floats largest[2] = {splat(max), splat(max)};
    // Only the two ends of a row can hide keys.
    int key = 0;
    for (; key < std::min(count, visible.begin); key += 2 * kVector) {
      make_two_vectors<true>(transform, scores, key, visible, largest);
    }
    for (; key + 2 * kVector <= std::min(count, visible.end); key += 2 * kVector) {
      make_two_vectors<false>(transform, scores, key, visible, largest);
    }
    for (; key < count; key += 2 * kVector) {
      make_two_vectors<true>(transform, scores, key, visible, largest);
    }
    return max_of(hn::Max(largest[0], largest[1]));
  }

  // Out of line, so that its constants take no registers from the loops of plain calls.
  HWY_NOINLINE float make_capped_logits(const flash::Operands& in, float* scores, int count,
                                        Span visible) const {
    return make_logits(ScoreTransform<true>(in), scores, count, visible);
  }

  HWY_INLINE void raise_max(float new_max, float* sums, int width) {
    if (!(new_max > max)) return;
    if (max != kMinusInfinity) {
      const Floats factor = exp2_of_small(splat(max - new_max));
      store(load(denominators) * factor, denominators);
      for (int i = 0; i < width; i += kVector) {
        store(load(sums + i) * factor, sums + i);
      }
    }
    max = new_max;
  }
};

/// Of two matrices of one row.
HWY_INLINE float dot(const Matrix& first, const Matrix& second) {
  Floats sum = splat(0.0f);
  for_each_vector(first.columns, [&](std::int64_t i, std::int64_t count) HWY_ATTR {
    sum = hn::MulAdd(load(row_of(first, 0), i, count), load(row_of(second, 0), i, count), sum);
  });
  return sum_of(sum);
}

/// Writes `sums * factor`. A factor of 0 gives zeros, without reading the sums.
HWY_FLATTEN inline void emit_row(const float* sums, float factor, const Destination& to) {
  const Row row = row_of(to, 0);
  if (factor == 0.0f) return fill(0.0f, row, to.matrix.columns);
  for_each_vector(to.matrix.columns, [&](std::int64_t i, std::int64_t count) HWY_ATTR {
    emit(load(sums + i) * splat(factor), row, i, count);
  });
}

HWY_INLINE void deliver_row(const flash::ForwardJob& job, const Segment& segment, int row,
                            int split, flash::Softmax softmax, const float* sums) {
  emit_row(sums, job.sums_factor(segment, row, softmax), job.sums_destination(segment, row, split));
  job.deliver_softmax(segment, row, split, softmax);
}

}  // namespace amaxis::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
