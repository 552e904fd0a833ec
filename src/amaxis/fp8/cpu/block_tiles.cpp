#include "amaxis/fp8/cpu/block_tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "amaxis/fp8/cpu/block_tiles.cpp"
#include <hwy/foreach_target.h>

#include "amaxis/fp8/cpu/encode-inl.h"

HWY_BEFORE_NAMESPACE();
namespace amaxis::cpu::HWY_NAMESPACE {

// A tile's rows are too short and far apart for the hardware prefetcher.
template <typename T>
HWY_INLINE const T* row_with_prefetch(const Matrix& x, std::int64_t row) {
  constexpr std::int64_t kRowsAhead = 8;
  constexpr std::int64_t kPerCacheLine = 64 / sizeof(T);
  for (std::int64_t i = 0; row + kRowsAhead < x.rows && i < x.columns; i += kPerCacheLine) {
    __builtin_prefetch(x.row<T>(row + kRowsAhead) + i);
  }
  return x.row<T>(row);
}

template <typename T>
HWY_FLATTEN void line_amaxes(const Matrix& x, PerLine<std::uint32_t>& amaxes) {
  amaxes = {};
  auto* columns = reinterpret_cast<std::int32_t*>(amaxes.columns);
  for (std::int64_t row = 0; row < x.rows; ++row) {
    const T* from = row_with_prefetch<T>(x, row);
    Ints row_amax = hn::Zero(kInts);
    for_each_vector(x.columns, [&](std::int64_t i, std::int64_t count) HWY_ATTR {
      const Ints magnitudes = magnitude_bits(load(from + i, count));
      row_amax = hn::Max(row_amax, magnitudes);
      hn::StoreU(hn::Max(hn::LoadU(kInts, columns + i), magnitudes), kInts, columns + i);
    });
    amaxes.rows[row] = largest_bits(row_amax);
  }
}

template <typename T, DType kFormat>
HWY_FLATTEN void encode_lines(const Matrix& x, const PerLine<float>& scales, bool all_finite,
                              const Matrix& by_row, const Matrix& by_column) {
  const auto encode = [all_finite](Floats values, Floats divisors) HWY_ATTR {
    return HWY_LIKELY(all_finite) ? encode_vector<kFormat, true>(values, divisors)
                                  : encode_vector<kFormat, false>(values, divisors);
  };
  for (std::int64_t row = 0; row < x.rows; ++row) {
    const T* from = row_with_prefetch<T>(x, row);
    std::uint8_t* first = by_row.data ? by_row.row<std::uint8_t>(row) : nullptr;
    std::uint8_t* second = by_column.data ? by_column.row<std::uint8_t>(row) : nullptr;
    const Floats row_scale = splat(scales.rows[row]);
    for_each_vector(x.columns, [&](std::int64_t i, std::int64_t count) HWY_ATTR {
      const Floats values = load(from + i, count);
      if (first) store_codes(encode(values, row_scale), first + i, count);
      if (second) store_codes(encode(values, load(scales.columns + i)), second + i, count);
    });
  }
}

BlockKernels target_block_kernels(DType source, DType format) {
  BlockKernels kernels{};
  visit_float(source, [&]<typename T>(T) {
    kernels = {line_amaxes<T>,
               format == DType::e4m3 ? encode_lines<T, DType::e4m3> : encode_lines<T, DType::e5m2>};
  });
  return kernels;
}

}  // namespace amaxis::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace amaxis::cpu {

HWY_EXPORT(target_block_kernels);

BlockKernels block_kernels(const Context& ctx, DType source, DType format) {
  return AMAXIS_CPU_KERNEL(ctx, target_block_kernels)(source, format);
}

}  // namespace amaxis::cpu
#endif
