#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "amaxis/ops/cpu/rms_norm.cpp"
#include <hwy/foreach_target.h>

#include "amaxis/ops/cpu/norm_rows-inl.h"
#include "amaxis/ops/cpu/weight_parts.h"

HWY_BEFORE_NAMESPACE();
namespace amaxis::cpu::HWY_NAMESPACE {

HWY_INLINE void scale_row(Row x, Row weight, Row y, std::int64_t width, float inverse) {
  for_each_vector(width, [&](std::int64_t i, std::int64_t count) HWY_ATTR {
    emit(load(x, i, count) * splat(inverse) * load(weight, i, count), y, i, count);
  });
}

// The usual types get loops of their own. On rows in the cache, testing each vector's type is a
// large part of the work.
HWY_INLINE void normalize_row(const RmsNormJob& job, std::int64_t row, float inverse) {
  const Row x = row_of(job.x, row);
  const Row weight = row_of(job.weight, 0);
  const Row y = row_of(job.y, row);
  const bool alike = x.dtype == y.dtype && !y.accumulate;
  if (alike && x.dtype == DType::bf16) {
    scale_row({x.data, DType::bf16}, weight, {y.data, DType::bf16}, job.x.columns, inverse);
  } else if (alike && x.dtype == DType::f32) {
    scale_row({x.data, DType::f32}, weight, {y.data, DType::f32}, job.x.columns, inverse);
  } else {
    scale_row(x, weight, y, job.x.columns, inverse);
  }
}

HWY_INLINE void normalize_batch(const RmsNormJob& job, std::int64_t first, std::int64_t rows) {
  float inverses[kMaxBatchRows];
  for (std::int64_t i = 0; i < rows; ++i) {
    inverses[i] = find_inverse_rms(row_of(job.x, first + i), job.x.columns, job.epsilon);
  }
  for (std::int64_t i = 0; i < rows; ++i) {
    normalize_row(job, first + i, inverses[i]);
  }
}

HWY_FLATTEN void rms_norm_rows(const RmsNormJob& job, std::int64_t begin, std::int64_t end) {
  for (RowBatches batch(job, begin, end); batch.rows() > 0; batch.advance()) {
    normalize_batch(job.run(batch.run()), batch.first(), batch.rows());
  }
}

/// `dweight` is this task's part, or null.
HWY_FLATTEN void rms_norm_backward_rows(const RmsNormBackwardJob& job, std::int64_t begin,
                                        std::int64_t end, float* dweight) {
  if (dweight) std::fill_n(dweight, round_up(job.x.columns, kLanes), 0.0f);
  for (RowBatches batch(job, begin, end); batch.rows() > 0; batch.advance()) {
    differentiate_batch(job.run(batch.run()), batch.first(), batch.rows(), dweight);
  }
}

}  // namespace amaxis::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace amaxis::cpu {

HWY_EXPORT(rms_norm_rows);
HWY_EXPORT(rms_norm_backward_rows);

void rms_norm_in_task(const Context& ctx, const RmsNormJob& job) {
  AMAXIS_CPU_KERNEL(ctx, rms_norm_rows)(job, 0, job.rows());
}

void rms_norm(Context& ctx, const RmsNormJob& job) {
  note_kernel(ctx, "rms_norm");
  const auto kernel = AMAXIS_CPU_KERNEL(ctx, rms_norm_rows);
  parallel_ranges(ctx, job.rows(), rows_per_task(job.x.columns),
                  [&](std::int64_t begin, std::int64_t end) { kernel(job, begin, end); });
}

void rms_norm_backward(Context& ctx, const RmsNormBackwardJob& job) {
  const WeightParts parts(ctx, job);
  note_kernel(ctx, "rms_norm_backward");
  const auto kernel = AMAXIS_CPU_KERNEL(ctx, rms_norm_backward_rows);
  parallel_for(ctx, parts.count(), [&](std::int64_t part, int /*worker*/) {
    kernel(job, parts.first_row(part), parts.first_row(part + 1), parts.sums(part));
  });
  parts.add_up(ctx);
}

}  // namespace amaxis::cpu
#endif
