#pragma once

// What a CPU kernel file needs outside its per-target code. See cast.cpp for the pattern.

#include <hwy/highway.h>

#include "amaxis/core/cpu/parallel.h"
#include "amaxis/core/cpu/runtime.h"
#include "amaxis/core/internal/context_impl.h"
#include "amaxis/core/tensor.h"

namespace amaxis::cpu {

/// Storage of the narrow float types.
enum class Bf16 : std::uint16_t {};
enum class F16 : std::uint16_t {};
enum class E4m3 : std::uint8_t {};
enum class E5m2 : std::uint8_t {};

/// Calls `body(T{})` with T the storage type of a float dtype.
template <typename Body>
void visit_float(DType dtype, const Body& body) {
  if (dtype == DType::f32) return body(float{});
  if (dtype == DType::bf16) return body(Bf16{});
  body(F16{});
}

template <typename Body>
void visit_fp8(DType dtype, const Body& body) {
  if (dtype == DType::e4m3) return body(E4m3{});
  body(E5m2{});
}

/// Picks the context's entry of a Highway dispatch table. Highway's own choice is process-wide.
template <typename Function, std::size_t kEntries>
Function choose_kernel(const Context& ctx, Function const (&table)[kEntries]) {
  if constexpr (kEntries == 1) {
    return table[0];
  } else {
    hwy::ChosenTarget chosen;
    chosen.Update(target_of(ctx).highway_bit);
    return table[chosen.GetIndex()];
  }
}

}  // namespace amaxis::cpu

/// The version of a function named in HWY_EXPORT that suits the context.
#define AMAXIS_CPU_KERNEL(ctx, function) \
  ::amaxis::cpu::choose_kernel(ctx, HWY_DISPATCH_TABLE(function))
