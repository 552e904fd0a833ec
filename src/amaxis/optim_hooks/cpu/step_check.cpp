#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "amaxis/optim_hooks/cpu/step_check.cpp"
#include <hwy/foreach_target.h>

#include <numeric>
#include "amaxis/core/cpu/row-inl.h"
#include "amaxis/optim_hooks/internal/step_check_job.h"

HWY_BEFORE_NAMESPACE();
namespace amaxis::cpu::HWY_NAMESPACE {

HWY_FLATTEN double sum_chunk_squares(const Matrix& chunk) {
  const hn::Repartition<double, FloatTag> doubles;
  const hn::Half<FloatTag> half;
  const Row gradient = row_of(chunk, 0);
  auto lower_sums = hn::Zero(doubles);
  auto upper_sums = hn::Zero(doubles);
  for_each_vector(chunk.columns, [&](std::int64_t i, std::int64_t count) HWY_ATTR {
    const Floats values = load(gradient, i, count);
    const auto lower = hn::PromoteTo(doubles, hn::LowerHalf(half, values));
    const auto upper = hn::PromoteTo(doubles, hn::UpperHalf(half, values));
    lower_sums = hn::MulAdd(lower, lower, lower_sums);
    upper_sums = hn::MulAdd(upper, upper, upper_sums);
  });
  return hn::GetLane(hn::SumOfLanes(doubles, lower_sums + upper_sums));
}

HWY_FLATTEN void apply_to_chunk(const Matrix& chunk, Verdict verdict) {
  const Row gradient = row_of(chunk, 0);
  if (verdict.skip != 0) return fill(0.0f, gradient, chunk.columns);
  for_each_vector(chunk.columns, [&](std::int64_t i, std::int64_t count) HWY_ATTR {
    emit(load(gradient, i, count) * splat(verdict.factor), gradient, i, count);
  });
}

}  // namespace amaxis::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace amaxis::cpu {

HWY_EXPORT(sum_chunk_squares);
HWY_EXPORT(apply_to_chunk);

void sum_squares(Context& ctx, const GradientBatch& batch, double* sums) {
  note_kernel(ctx, "sum_squares");
  const auto kernel = AMAXIS_CPU_KERNEL(ctx, sum_chunk_squares);
  parallel_for(ctx, batch.chunks, [&](std::int64_t chunk, int /*worker*/) {
    sums[chunk] = kernel(batch.chunk(chunk));
  });
}

void share_sums(Context& ctx, const DecideJob& job) {
  note_kernel(ctx, "share_sums");
  const double* split = job.sums + job.own_chunks;
  serially(ctx, [&] {
    record_share(job, std::accumulate(job.sums, split, 0.0),
                 std::accumulate(split, job.sums + job.chunks, 0.0));
  });
}

void decide_step(Context& ctx, const DecideJob& job) {
  note_kernel(ctx, "decide_step");
  serially(ctx,
           [&] { record_verdict(job, std::accumulate(job.sums, job.sums + job.chunks, 0.0)); });
}

void apply_verdict(Context& ctx, const GradientBatch& batch, const Verdict* verdict) {
  note_kernel(ctx, "apply_verdict");
  if (verdict->factor == 1.0f) return;
  const auto kernel = AMAXIS_CPU_KERNEL(ctx, apply_to_chunk);
  parallel_for(ctx, batch.chunks,
               [&](std::int64_t chunk, int /*worker*/) { kernel(batch.chunk(chunk), *verdict); });
}

}  // namespace amaxis::cpu
#endif
