// Rows whose float type is known only at run time. Beside a streaming kernel's arithmetic the
// branch on the type is free, and one compiled loop serves every mix of types.
// Included once per Highway target.
#if defined(AMAXIS_CORE_CPU_ROW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef AMAXIS_CORE_CPU_ROW_INL_H
#undef AMAXIS_CORE_CPU_ROW_INL_H
#else
#define AMAXIS_CORE_CPU_ROW_INL_H
#endif

#include <cstddef>

#include "amaxis/core/cpu/simd-inl.h"
#include "amaxis/core/internal/destination.h"

HWY_BEFORE_NAMESPACE();
namespace amaxis::cpu::HWY_NAMESPACE {

struct Row {
  void* data = nullptr;
  DType dtype = DType::f32;
  bool accumulate = false;  // what emit() does

  explicit operator bool() const { return data != nullptr; }
};

HWY_INLINE std::int64_t float_bytes(DType dtype, std::int64_t count) {
  return count * (dtype == DType::f32 ? 4 : 2);
}

HWY_INLINE Row row_of(const Matrix& matrix, std::int64_t index) {
  const std::int64_t offset = float_bytes(matrix.dtype, index * matrix.row_stride);
  return {static_cast<std::byte*>(matrix.data) + offset, matrix.dtype};
}

/// No row, if the result is not wanted.
HWY_INLINE Row row_of(const Destination& to, std::int64_t index) {
  if (!to) return {};
  return {row_of(to.matrix, index).data, to.matrix.dtype, to.accumulate};
}

HWY_INLINE Floats load(Row from, std::int64_t index) {
  if (HWY_LIKELY(from.dtype == DType::bf16)) return load(static_cast<Bf16*>(from.data) + index);
  if (HWY_LIKELY(from.dtype == DType::f32)) return load(static_cast<float*>(from.data) + index);
  return load(static_cast<F16*>(from.data) + index);
}

HWY_INLINE void store(Floats values, Row to, std::int64_t index) {
  if (HWY_LIKELY(to.dtype == DType::bf16))
    return store(values, static_cast<Bf16*>(to.data) + index);
  if (HWY_LIKELY(to.dtype == DType::f32))
    return store(values, static_cast<float*>(to.data) + index);
  store(values, static_cast<F16*>(to.data) + index);
}

HWY_NOINLINE inline void read_tail(Row from, std::int64_t index, std::int64_t count, float* lanes) {
  std::byte bytes[sizeof(float) * kLanes] = {};
  std::memcpy(bytes, static_cast<std::byte*>(from.data) + float_bytes(from.dtype, index),
              float_bytes(from.dtype, count));
  store(load(Row{bytes, from.dtype}, 0), lanes);
}

HWY_NOINLINE inline void write_tail(const float* lanes, Row to, std::int64_t index,
                                    std::int64_t count) {
  std::byte bytes[sizeof(float) * kLanes];
  store(load(lanes), Row{bytes, to.dtype}, 0);
  std::memcpy(static_cast<std::byte*>(to.data) + float_bytes(to.dtype, index), bytes,
              float_bytes(to.dtype, count));
}

/// Loads `count` lanes from `index` on and zeros in the rest, touching no memory past them.
HWY_INLINE Floats load(Row from, std::int64_t index, std::int64_t count) {
  if (HWY_LIKELY(count >= kLanes)) return load(from, index);
  float lanes[kLanes];
  read_tail(from, index, count, lanes);
  return load(lanes);
}

/// Stores `count` lanes, or adds them to what is there.
HWY_INLINE void emit(Floats values, Row to, std::int64_t index, std::int64_t count) {
  if (to.accumulate) values += load(to, index, count);
  if (HWY_LIKELY(count >= kLanes)) return store(values, to, index);
  float lanes[kLanes];
  store(values, lanes);
  write_tail(lanes, to, index, count);
}

HWY_INLINE void fill(float value, Row to, std::int64_t length) {
  for (std::int64_t index = 0; index < length; index += kLanes) {
    emit(splat(value), to, index, length - index);
  }
}

}  // namespace amaxis::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
