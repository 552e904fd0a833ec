// The kernels around a cuBLASLt product, for what the library does not do itself.
#pragma once

#include "amaxis/fp8/internal/backend.h"

namespace amaxis::cuda {

// Codes to FP16 or BF16, which hold both formats exactly.
void widen_codes(Context& ctx, const Matrix& codes, const Matrix& wide);

// Copies an operand's codes into `packed` [outer, k], which is k-major and may be larger on both
// axes. The rest of it becomes zero.
void pack_codes(Context& ctx, const MatmulOperand& operand, const Matrix& packed);

// Writes `count` scales: the operand's vector, or its one value repeated.
void copy_scales(Context& ctx, const MatmulOperand& operand, float* scales, std::int64_t count);

// *alpha = scale_a * scale_b, and *beta = 1 or 0, for a job whose scales are single values.
void write_factors(Context& ctx, const MatmulJob& job, float* alpha, float* beta);

// c (+)= sums * scale_a * scale_b + bias. `sums` is FP32 [m, n]; absent if k is 0.
void finish_product(Context& ctx, const MatmulJob& job, const Matrix& sums);

}  // namespace amaxis::cuda
