#pragma once

#include "amaxis/fp8/internal/backend.h"

namespace amaxis::cpu {

/// Finished FP32 sums for part of a job's result.
struct SumBlock {
  const float* sums;
  std::int64_t stride;
  std::int64_t first_row;
  std::int64_t rows;
  std::int64_t first_column;
  std::int64_t columns;
};

/// Scales the sums, adds the bias, which must be FP32, and writes the result.
using Epilogue = void (*)(const MatmulJob& job, const SumBlock& block);
Epilogue matmul_epilogue(const Context& ctx);

}  // namespace amaxis::cpu
