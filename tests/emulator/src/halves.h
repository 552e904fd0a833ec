#pragma once

#include <bit>
#include <cstdint>

namespace amaxis::emulator {

// The lower (0) or upper (1) BF16 or FP16 element of a word.
template <bool Bf16>
float widen(uint32_t word, int half) {
  const uint32_t bits = (word >> (16 * half)) & 0xFFFF;
  if (Bf16) return std::bit_cast<float>(bits << 16);
  const uint32_t fields = (bits & 0x8000) << 16 | (bits & 0x7FFF) << 13;
  const bool special = (bits & 0x7C00) == 0x7C00;
  return special ? std::bit_cast<float>(fields | 0x7F800000)
                 : std::bit_cast<float>(fields) * 0x1p112f;
}

}  // namespace amaxis::emulator
