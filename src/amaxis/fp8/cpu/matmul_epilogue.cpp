#include "amaxis/fp8/cpu/matmul_epilogue.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "amaxis/fp8/cpu/matmul_epilogue.cpp"
#include <hwy/foreach_target.h>

#include "amaxis/core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace amaxis::cpu::HWY_NAMESPACE {

// The smaller scale goes first. The scales' own product can underflow, and the sum times the
// larger one can overflow, where the result is an ordinary number.
HWY_INLINE Floats scaled(Floats sums, Floats first, Floats second) {
  const auto in_order = first < second;
  return sums * hn::IfThenElse(in_order, first, second) * hn::IfThenElse(in_order, second, first);
}

template <typename T>
HWY_FLATTEN void write_row(const MatmulJob& job, const SumBlock& block, std::int64_t row) {
  const float* sums = block.sums + (row - block.first_row) * block.stride;
  T* c = job.c.row<T>(row) + block.first_column;
  const float* bias = job.bias.data ? job.bias.row<float>(0) + block.first_column : nullptr;
  const bool per_column = job.b.scales.per == ScalePer::row && !job.scales_by_block();
  const float* column_scales = per_column ? &job.b.scales.at(block.first_column) : nullptr;
  const Floats scale_a = splat(job.final_scale(job.a.scales, row));
  const Floats scale_b = splat(job.final_scale(job.b.scales, 0));
  const bool accumulate = job.accumulate;

  for_each_vector(block.columns, [&](std::int64_t i, std::int64_t count) HWY_ATTR {
    Floats values = column_scales ? scaled(load(sums + i), scale_a, load(column_scales + i, count))
                                  : scaled(load(sums + i), scale_a, scale_b);
    if (bias) values += load(bias + i, count);
    emit(values, c + i, count, accumulate);
  });
}

void write_block(const MatmulJob& job, const SumBlock& block) {
  visit_float(job.c.dtype, [&]<typename T>(T) {
    for (std::int64_t row = block.first_row; row < block.first_row + block.rows; ++row) {
      write_row<T>(job, block, row);
    }
  });
}

}  // namespace amaxis::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace amaxis::cpu {

HWY_EXPORT(write_block);

Epilogue matmul_epilogue(const Context& ctx) {
  return AMAXIS_CPU_KERNEL(ctx, write_block);
}

}  // namespace amaxis::cpu
#endif
