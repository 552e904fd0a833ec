// What code that is written once for both back ends may do with `Floats`. CUDA's twin of this file
// makes that type a single float. Included once per Highway target.
#if defined(AMAXIS_CORE_CPU_PORTABLE_FLOATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef AMAXIS_CORE_CPU_PORTABLE_FLOATS_INL_H
#undef AMAXIS_CORE_CPU_PORTABLE_FLOATS_INL_H
#else
#define AMAXIS_CORE_CPU_PORTABLE_FLOATS_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include "amaxis/core/cpu/math-inl.h"
#include "amaxis/core/cpu/row-inl.h"
#include "amaxis/core/internal/heads.h"

// Marks a function of such code.
#define AMAXIS_STEP HWY_FLATTEN inline

HWY_BEFORE_NAMESPACE();
namespace amaxis::cpu::HWY_NAMESPACE {

HWY_INLINE Floats multiply_add(Floats first, Floats second, Floats sum) {
  return hn::MulAdd(first, second, sum);
}

/// log(1 + e^x)
HWY_INLINE Floats softplus(Floats x) {
  const Floats tail = hn::Log1p(kFloats, exp(hn::Neg(hn::Abs(x))));
  return hn::IfThenZeroElse(x < splat(0.0f), x) + tail;
}

/// From a column on. Past the row's end these read zeros and write nothing.
HWY_INLINE Floats fetch(const Matrix& from, std::int64_t row, std::int64_t column) {
  if (column >= from.columns) return splat(0.0f);
  return load(row_of(from, row), column, from.columns - column);
}
HWY_INLINE void deliver(Floats values, const Destination& to, std::int64_t row,
                        std::int64_t column) {
  emit(values, row_of(to, row), column, to.matrix.columns - column);
}

/// One element, in every lane.
HWY_INLINE Floats fetch_one(const Matrix& from, std::int64_t row, std::int64_t column) {
  return splat(hn::GetLane(fetch(from, row, column)));
}

HWY_INLINE Floats fetch(const Heads& from, Place place, int column) {
  return fetch(from.row(place), 0, column);
}
HWY_INLINE void deliver(Floats values, const Heads& to, Place place, int column) {
  deliver(values, to.destination(place), 0, column);
}

}  // namespace amaxis::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
