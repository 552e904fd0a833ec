// Emulated. Each lane reads its own row, in the sanitizers' sight. Sums round to nearest, where a
// tensor core truncates.
#pragma once

#include <type_traits>

#include "amaxis/core/cuda/hw/memory.h"
#include "emulator/matrix_units.h"

namespace amaxis::cuda::hw {

AMAXIS_NOINLINE inline void load_matrices(uint32_t (&words)[4], const void* row,
                                          bool transposed = false) {
  const auto own = load<uint4>(row);
  words[0] = own.x;
  words[1] = own.y;
  words[2] = own.z;
  words[3] = own.w;
  emulator::exchange_matrices(words, transposed);
}

inline void load_matrices_transposed(uint32_t (&words)[4], const void* row) {
  load_matrices(words, row, true);
}

// Touches only a lane's registers, so sanitizing it would cost time and find nothing.
template <class T>
AMAXIS_NOINLINE __attribute__((no_sanitize("address", "thread", "undefined"))) void mma(
    float (&upper)[2], float (&lower)[2], const uint32_t (&a)[4], uint32_t b_left,
    uint32_t b_right) {
  emulator::MmaOperands operands = {
      {a[0], a[1], a[2], a[3]}, {b_left, b_right}, {upper[0], upper[1], lower[0], lower[1]}};
  emulator::multiply_matrices(operands, std::is_same_v<T, __nv_bfloat16>);
  upper[0] = operands.c[0];
  upper[1] = operands.c[1];
  lower[0] = operands.c[2];
  lower[1] = operands.c[3];
}

}  // namespace amaxis::cuda::hw
