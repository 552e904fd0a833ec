#pragma once

#include <cstdint>

#include "amaxis/core/context.h"

namespace amaxis::cpu {

/// The instruction set that a context's kernels use.
struct Target {
  const char* name;
  std::int64_t highway_bit;
  bool bf16_dot;  // AVX512-BF16, which Highway 1.0 does not use by itself
};

const Target& target_of(const Context& ctx);
int thread_count(const Context& ctx);

}  // namespace amaxis::cpu
