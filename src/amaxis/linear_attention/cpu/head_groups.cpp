#include "amaxis/linear_attention/internal/job.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "amaxis/linear_attention/cpu/head_groups.cpp"
#include <hwy/foreach_target.h>

#include "amaxis/core/cpu/portable_floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace amaxis::cpu::HWY_NAMESPACE {

HWY_FLATTEN void sum_group_rows(const delta::GroupSumJob& job, std::int64_t begin,
                                std::int64_t end) {
  for (std::int64_t row = begin; row < end; ++row) {
    const Place place = job.place(row);
    for (int c = 0; c < job.total.width; c += kLanes) {
      Floats sum = splat(0.0f);
      for (int member = 0; member < job.group; ++member) {
        sum += load(job.part(place, member) + c, job.total.width - c);
      }
      deliver(sum, job.total, place, c);
    }
  }
}

}  // namespace amaxis::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace amaxis::cpu {

HWY_EXPORT(sum_group_rows);

void sum_head_groups(Context& ctx, const delta::GroupSumJob& job) {
  note_kernel(ctx, "sum_head_groups");
  const auto kernel = AMAXIS_CPU_KERNEL(ctx, sum_group_rows);
  parallel_ranges(ctx, job.rows(), rows_per_task(job.total.width * job.group),
                  [&](std::int64_t begin, std::int64_t end) { kernel(job, begin, end); });
}

}  // namespace amaxis::cpu
#endif
