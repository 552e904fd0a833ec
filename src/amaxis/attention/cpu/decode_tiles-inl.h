// Products of a few rows with a few keys that are read where they lie. Included once per Highway
// target.
#if defined(AMAXIS_ATTENTION_CPU_DECODE_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef AMAXIS_ATTENTION_CPU_DECODE_TILES_INL_H
#undef AMAXIS_ATTENTION_CPU_DECODE_TILES_INL_H
#else
#define AMAXIS_ATTENTION_CPU_DECODE_TILES_INL_H
#endif

#include <array>
#include <type_traits>

#include "amaxis/attention/cpu/codes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace amaxis::cpu::HWY_NAMESPACE {

constexpr int kRowsAtOnce = 4;
constexpr int kKeysAtOnce = 4;
constexpr int kKeysAhead = 8;  // of a prefetch

/// The columns of `kParts` vectors. Only a single vector may have fewer than all its `lanes`.
template <int kParts>
struct Columns {
  std::int64_t first;
  std::int64_t lanes = kVector;
};

/// One head's rows of some keys, and those to prefetch.
template <typename T>
struct KeyRows {
  static constexpr bool kCodes = std::is_same_v<T, E4m3>;

  const T* rows[kKeysAtOnce];
  const T* ahead[kKeysAtOnce];
  int width;

  HWY_INLINE KeyRows(const T* const* first_heads, std::int64_t head_offset, int size)
      : width(size) {
#pragma GCC unroll 4
    for (int key = 0; key < kKeysAtOnce; ++key) {
      rows[key] = first_heads[key] + head_offset;
      ahead[key] = first_heads[key + kKeysAhead] + head_offset;
    }
  }

  HWY_INLINE const T* operator[](int key) const { return rows[key]; }
  HWY_INLINE void prefetch(int key, std::int64_t column) const {
    __builtin_prefetch(ahead[key] + column);
  }

  /// Calls visit(columns) across the width. Codes are cheaper to widen two vectors at a time.
  template <typename Visit>
  HWY_INLINE void for_each_run(const Visit& visit) const {
    std::int64_t first = 0;
    if constexpr (kCodes) {
      for (; first + 2 * kVector <= width; first += 2 * kVector) {
        visit(Columns<2>{first});
      }
    }
    for (; first + kVector <= width; first += kVector) {
      visit(Columns<1>{first});
    }
    if (first < width) visit(Columns<1>{first, (width - first) % kVector});
  }

  /// Codes come divided by kE4m3Shrinkage, which their scales must undo.
  template <int kParts>
  HWY_INLINE std::array<Floats, kParts> read(int key, Columns<kParts> columns) const {
    prefetch(key, columns.first);
    if constexpr (kParts == 2) {
      return load_shrunk_codes(rows[key] + columns.first);
    } else {
      const Floats values = load(rows[key] + columns.first, columns.lanes);
      return {kCodes ? values * splat(1 / kE4m3Shrinkage) : values};
    }
  }
};

/// Keeps the compiler from loading a vector again for each of its uses. Widening codes leaves
/// no room for those loads.
HWY_INLINE Floats in_register(Floats values) {
#if HWY_ARCH_X86
  asm("" : "+v"(values.raw));
#endif
  return values;
}

/// The vector whose lane i is the sum of the lanes of `vectors[i]`.
template <int kCount = kVector>
HWY_INLINE Floats sum_each(const Floats* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    const Floats low = sum_each<kCount / 2>(vectors);
    const Floats high = sum_each<kCount / 2>(vectors + kCount / 2);
    return hn::ConcatEven(kFloats, high, low) + hn::ConcatOdd(kFloats, high, low);
  }
}

/// Dot products, each spread over a vector's lanes until they are stored.
class DotTile {
 public:
  HWY_INLINE DotTile() {
    for_each([](int /*row*/, int /*key*/, Floats& dot) HWY_ATTR { dot = splat(0.0f); });
  }

  /// With `kPairs` the queries are BF16, paired as the keys are read, and the width is a multiple
  /// of two vectors.
  template <bool kPairs, typename T>
  HWY_INLINE void add(Sums queries, KeyRows<T> keys) {
    if constexpr (!kPairs) {
#pragma GCC unroll 2
      for (int first = 0; first < kKeysAtOnce; first += kKeysInRegisters) {
        add_floats(queries, keys, first);
      }
    } else if constexpr (std::is_same_v<T, E4m3>) {
      add_code_pairs(queries, keys);
    } else {
      add_pairs(queries, keys);
    }
  }

  HWY_INLINE void store_sums(Sums to) {
    float sums[kSize];
#pragma GCC unroll 4
    for (int i = 0; i < kSize; i += kVector) {
      store(sum_each(dots_ + i), sums + i);
    }
#pragma GCC unroll 4
    for (int row = 0; row < kRowsAtOnce; ++row) {
      std::memcpy(to.row(row), sums + row * kKeysAtOnce, sizeof(float) * kKeysAtOnce);
    }
  }

 private:
  static constexpr int kSize = kRowsAtOnce * kKeysAtOnce;
  // So many keys' dot products take half of a target's registers.
  static constexpr int kKeysInRegisters = kVector == 16 ? 4 : 2;

  template <typename T>
  HWY_INLINE void add_floats(Sums queries, KeyRows<T> keys, int first_key) {
    keys.for_each_run([&]<int kParts>(Columns<kParts> columns) HWY_ATTR {
      std::array<Floats, kParts> runs[kKeysInRegisters];
#pragma GCC unroll 4
      for (int key = 0; key < kKeysInRegisters; ++key) {
        runs[key] = keys.read(first_key + key, columns);
      }
#pragma GCC unroll 8
      for (int step = 0; step < kParts * kRowsAtOnce; ++step) {
        const int part = step / kRowsAtOnce;
        const int row = step % kRowsAtOnce;
        Floats query = load(queries.row(row) + columns.first + part * kVector);
        if constexpr (kParts == 2) query = in_register(query);
#pragma GCC unroll 4
        for (int key = 0; key < kKeysInRegisters; ++key) {
          Floats& dot = dots_[row * kKeysAtOnce + first_key + key];
          dot = hn::MulAdd(query, runs[key][part], dot);
        }
      }
    });
  }

  template <typename T>
  HWY_INLINE void add_pairs(Sums queries, KeyRows<T> keys) {
    for (int i = 0; i < keys.width; i += 2 * kVector) {
      for_each([&](int row, int key, Floats& dot) HWY_ATTR {
        if (row == 0) keys.prefetch(key, i);
        dot = add_pair_products(load(queries.row(row) + i / 2), load_pairs(keys[key] + i), dot);
      });
    }
  }

  // The shuffles widen 64 codes at once: a run of each of two keys.
  HWY_INLINE void add_code_pairs(Sums queries, KeyRows<E4m3> keys) {
    for (int i = 0; i < keys.width; i += 2 * kVector) {
      Floats pairs[kKeysAtOnce / 2][2];
#pragma GCC unroll 2
      for (int key = 0; key < kKeysAtOnce; key += 2) {
        keys.prefetch(key, i);
        keys.prefetch(key + 1, i);
        load_code_pairs(keys[key] + i, keys[key + 1] + i, pairs[key / 2]);
      }
      for_each([&](int row, int key, Floats& dot) HWY_ATTR {
        dot = add_pair_products(load(queries.row(row) + i / 2), pairs[key / 2][key % 2], dot);
      });
    }
  }

  template <typename Body>
  HWY_INLINE void for_each(const Body& body) {
#pragma GCC unroll 16
    for (int i = 0; i < kSize; ++i) {
      const int row = i % kRowsAtOnce;
      const int key = i / kRowsAtOnce;
      body(row, key, dots_[row * kKeysAtOnce + key]);
    }
  }

  Floats dots_[kSize];
};

/// sums[rows, width] += weights[rows, keys] values[keys, width]
template <typename T>
HWY_INLINE void add_weighted_values(Sums weights, KeyRows<T> values, Sums sums) {
  Floats factors[kRowsAtOnce][kKeysAtOnce];
#pragma GCC unroll 16
  for (int i = 0; i < kRowsAtOnce * kKeysAtOnce; ++i) {
    factors[i / kKeysAtOnce][i % kKeysAtOnce] =
        splat(weights.row(i / kKeysAtOnce)[i % kKeysAtOnce]);
  }
  values.for_each_run([&]<int kParts>(Columns<kParts> columns) HWY_ATTR {
    std::array<Floats, kParts> runs[kKeysAtOnce];
#pragma GCC unroll 4
    for (int key = 0; key < kKeysAtOnce; ++key) {
      runs[key] = values.read(key, columns);
    }
#pragma GCC unroll 8
    for (int step = 0; step < kRowsAtOnce * kParts; ++step) {
      const int row = step / kParts;
      const int part = step % kParts;
      float* const to = sums.row(row) + columns.first + part * kVector;
      Floats sum = load(to);
#pragma GCC unroll 4
      for (int key = 0; key < kKeysAtOnce; ++key) {
        sum = hn::MulAdd(factors[row][key], runs[key][part], sum);
      }
      store(sum, to);
    }
  });
}

/// The same with BF16 weights, side by side. The width is a multiple of two vectors.
template <typename T>
HWY_INLINE void add_weighted_pairs(Sums weights, KeyRows<T> values, Sums sums) {
  Floats factors[kRowsAtOnce][2];
#pragma GCC unroll 8
  for (int i = 0; i < 2 * kRowsAtOnce; ++i) {
    factors[i / 2][i % 2] = splat(weights.row(i / 2)[i % 2]);
  }
  for (int i = 0; i < values.width; i += 2 * kVector) {
    Floats pairs[2][2];  // [two keys, vector]
#pragma GCC unroll 2
    for (int key = 0; key < kKeysAtOnce; key += 2) {
      values.prefetch(key, i);
      values.prefetch(key + 1, i);
      zip_pairs(values[key] + i, values[key + 1] + i, pairs[key / 2]);
    }
#pragma GCC unroll 8
    for (int part = 0; part < 2 * kRowsAtOnce; ++part) {
      const int row = part / 2;
      float* const to = sums.row(row) + i + part % 2 * kVector;
      const Floats sum = add_pair_products(factors[row][0], pairs[0][part % 2], load(to));
      store(add_pair_products(factors[row][1], pairs[1][part % 2], sum), to);
    }
  }
}

}  // namespace amaxis::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
