// What forward needs to read an FP8 cache. Products are taken with the bare codes, which are exact
// in BF16. The keys' scales then multiply the scores, and the values' scales the weights.
// Included once per Highway target.
#if defined(AMAXIS_ATTENTION_CPU_CODES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef AMAXIS_ATTENTION_CPU_CODES_INL_H
#undef AMAXIS_ATTENTION_CPU_CODES_INL_H
#else
#define AMAXIS_ATTENTION_CPU_CODES_INL_H
#endif

#include <array>

#include "amaxis/attention/cpu/softmax-inl.h"

#if HWY_TARGET == HWY_AVX3
#include "amaxis/core/cpu/amx_pack-inl.h"
#endif

HWY_BEFORE_NAMESPACE();
namespace amaxis::cpu::HWY_NAMESPACE {

/// 2 * kVector codes, divided by kE4m3Shrinkage. Their FP16 patterns fill a whole register, so each
/// integer step serves two vectors.
HWY_INLINE std::array<Floats, 2> load_shrunk_codes(const E4m3* from) {
  const auto halves = load_shrunk_f16(hn::Repartition<std::uint16_t, FloatTag>(), from);
  return {widen_f16(hn::LowerHalf(kHalfWords, halves)),
          widen_f16(hn::UpperHalf(kHalfWords, halves))};
}

/// Whether the two functions below can run, and are worth it.
inline bool has_code_shuffles() {
#if HWY_TARGET == HWY_AVX3
  return __builtin_cpu_supports("avx512vbmi") != 0;
#else
  return false;
#endif
}

/// Two runs of 2 * kVector codes, each as a vector of the pairs that `store_left` makes.
HWY_INLINE void load_code_pairs(const E4m3* first, const E4m3* second, Floats (&pairs)[2]) {
#if HWY_TARGET == HWY_AVX3
  using Pairer = Fp8Pairer<Runs::along>;
  Pairer(DType::e4m3)
      .pair(Pairer::read(reinterpret_cast<const std::byte*>(first)),
            Pairer::read(reinterpret_cast<const std::byte*>(second)), pairs);
#else
  pairs[0] = pair_up(load(first), load(first + kVector));
  pairs[1] = pair_up(load(second), load(second + kVector));
#endif
}

/// As for BF16.
HWY_INLINE void zip_pairs(const E4m3* low, const E4m3* high, Floats (&pairs)[2]) {
#if HWY_TARGET == HWY_AVX3
  using Pairer = Fp8Pairer<Runs::across>;
  Pairer(DType::e4m3)
      .pair(Pairer::read(reinterpret_cast<const std::byte*>(low)),
            Pairer::read(reinterpret_cast<const std::byte*>(high)), pairs);
#else
  pairs[0] = pair_up(load(low), load(high));
  pairs[1] = pair_up(load(low + kVector), load(high + kVector));
#endif
}

/// Stores `count` floats, and those that pad them, as a row of a left operand. It works in place.
template <bool kPairs>
HWY_INLINE void store_left_row(const float* values, int count, Word* row) {
  for (int i = 0; i < count; i += 2 * kVector) {
    store_left<kPairs>(load(values + i), load(values + i + kVector), row, i);
  }
}

/// The scales of a block of keys, for some heads. It takes no room unless the cache is in FP8.
class KeyScales {
 public:
  KeyScales(Carver& carver, const flash::Operands& in, int heads, int keys)
      : in_(in),
        second_tensor_(in.latent ? in.scales.k_pos : in.scales.v),
        k_(carver.sums(heads, in.has_codes() ? keys : 0)),
        second_(carver.sums(heads, in.has_codes() ? keys : 0)) {}

  /// These two take the place of each key's first head, as place_of(index in the block).
  template <typename PlaceOf>
  HWY_INLINE void prefetch(int keys, const PlaceOf& place_of) const {
    for (int key = 0; key < keys; ++key) {
      __builtin_prefetch(in_.scales.k.at<const float>(place_of(key)));
      __builtin_prefetch(second_tensor_.at<const float>(place_of(key)));
    }
  }
  /// `shrinkage` is what the products' codes are divided by.
  template <typename PlaceOf>
  HWY_INLINE void gather(int heads, int keys, const PlaceOf& place_of, float shrinkage = 1.0f) {
    gather_from(in_.scales.k, heads, keys, place_of, shrinkage, k_);
    gather_from(second_tensor_, heads, keys, place_of, shrinkage, second_);
  }

  /// Turns a row's products with the codes of some `keys` into those with their values. Under MLA,
  /// it adds the `positional` ones.
  HWY_INLINE void scale_products(int head, Span keys, Sums all_products, Sums positional,
                                 int row) const {
    float* const products = all_products.row(row);
    multiply(products, k_.row(head) + keys.begin, keys.size());
    for (int i = 0; in_.latent && i < keys.size(); i += kVector) {
      const Floats scales = load(second_.row(head) + keys.begin + i);
      store(hn::MulAdd(load(positional.row(row) + i), scales, load(products + i)), products + i);
    }
  }

  /// Turns the weights of values into those of their codes.
  HWY_INLINE void scale_weights(int head, Span keys, float* weights) const {
    multiply(weights, (in_.latent ? k_ : second_).row(head) + keys.begin, keys.size());
  }

 private:
  template <typename PlaceOf>
  static HWY_INLINE void gather_from(const Heads& from, int heads, int keys,
                                     const PlaceOf& place_of, float factor, Sums to) {
    for (int head = 0; keys % kVector != 0 && head < heads; ++head) {
      store(splat(0.0f), to.row(head) + (keys - keys % kVector));
    }
    for (int key = 0; key < keys; ++key) {
      const auto* const first_head = from.at<const float>(place_of(key));
      for (int head = 0; head < heads; ++head) {
        to.row(head)[key] = first_head[head * from.head_stride] * factor;
      }
    }
  }

  static HWY_INLINE void multiply(float* values, const float* scales, int count) {
    for (int i = 0; i < count; i += kVector) {
      store(load(values + i) * load(scales + i), values + i);
    }
  }

  const flash::Operands& in_;
  const Heads& second_tensor_;
  Sums k_;       // [heads, keys]
  Sums second_;  // of the values, or of MLA's positional keys
};

}  // namespace amaxis::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
