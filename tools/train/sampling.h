#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "amaxis/core/tensor_view.h"

namespace amaxis::tools {

/// SplitMix64's output function.
constexpr std::uint64_t scramble(std::uint64_t value) {
  value += 0x9E3779B97F4A7C15;
  value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
  value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
  return value ^ (value >> 31);
}

/// Fills a host i32 [2, sequences, length] with windows of `tokens`, and with the tokens that
/// follow. The windows depend only on the seed and on `first_sequence`, the number drawn before.
template <typename Token>
void sample_windows(std::span<const Token> tokens, std::uint64_t seed, std::int64_t first_sequence,
                    const TensorView& batch) {
  const std::int64_t length = batch.size(2);
  const std::size_t windows = tokens.size() - length;
  auto* inputs = batch.data<std::int32_t>();
  auto* targets = inputs + batch.stride(0);
  for (std::int64_t sequence = 0; sequence < batch.size(1); ++sequence) {
    const Token* window = &tokens[scramble(scramble(seed) + first_sequence + sequence) % windows];
    std::copy_n(window, length, inputs + sequence * length);
    std::copy_n(window + 1, length, targets + sequence * length);
  }
}

}  // namespace amaxis::tools
