#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "amaxis/optim_hooks/cpu/adamw.cpp"
#include <hwy/foreach_target.h>

#include "amaxis/core/cpu/row-inl.h"
#include "amaxis/optim_hooks/internal/adamw_job.h"

HWY_BEFORE_NAMESPACE();
namespace amaxis::cpu::HWY_NAMESPACE {

HWY_FLATTEN void adamw_chunk(const AdamWJob& job, std::int64_t chunk) {
  const AdamWEntry& entry = job.entries[owner_of(chunk, job.entries, job.count)];
  const Matrix piece = entry.row_of(chunk);
  const Row gradients = row_of(piece, 0);
  float* values = entry.value + entry.offset_of(chunk);
  float* first_moments = entry.first_moment + entry.offset_of(chunk);
  float* second_moments = entry.second_moment + entry.offset_of(chunk);

  const Floats clip_factor = splat(job.verdict->factor);
  const Floats beta1 = splat(job.options.beta1);
  const Floats beta2 = splat(job.options.beta2);
  const Floats epsilon = splat(job.options.epsilon);
  const Floats step_size = splat(job.coefficients->step_size);
  const Floats correction = splat(job.coefficients->correction);
  const Floats retention = splat(entry.decays ? job.coefficients->retention : 1.0f);
  const Floats one = splat(1.0f);

  for_each_vector(piece.columns, [&](std::int64_t i, std::int64_t count) HWY_ATTR {
    const Floats gradient = load(gradients, i, count) * clip_factor;
    const Floats value = load(values + i, count);
    const Floats first =
        hn::MulAdd(beta1, load(first_moments + i, count), (one - beta1) * gradient);
    const Floats second =
        hn::MulAdd(beta2, load(second_moments + i, count), (one - beta2) * gradient * gradient);
    const Floats direction = first / hn::MulAdd(hn::Sqrt(second), correction, epsilon);
    store(first, first_moments + i, count);
    store(second, second_moments + i, count);
    store(hn::NegMulAdd(step_size, direction, value * retention), values + i, count);
  });
}

}  // namespace amaxis::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace amaxis::cpu {

HWY_EXPORT(adamw_chunk);

void adamw_step(Context& ctx, const AdamWJob& job) {
  note_kernel(ctx, "adamw");
  if (job.verdict->skip != 0) return;
  serially(ctx, [&] { begin_adamw_step(job); });
  const auto kernel = AMAXIS_CPU_KERNEL(ctx, adamw_chunk);
  parallel_for(ctx, job.chunks, [&](std::int64_t chunk, int /*worker*/) { kernel(job, chunk); });
}

}  // namespace amaxis::cpu
#endif
