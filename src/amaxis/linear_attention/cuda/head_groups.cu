#include "amaxis/core/cuda/rows.h"
#include "amaxis/linear_attention/internal/job.h"

namespace amaxis::cuda {
namespace {

// `rows` is [job.rows(), width], in shape only.
template <int Width>
__global__ void sum_groups_kernel(delta::GroupSumJob job, Matrix rows) {
  for_each_group<Width>(rows, [&](std::int64_t row, std::int64_t column) {
    const Place place = job.place(row);
    Group<Width> sum = {};
    for (int member = 0; member < job.group; ++member) {
      Group<Width> part;
      load_floats(job.part(place, member) + column, part.values);
      unrolled<Width>([&](int i) { sum[i] += part[i]; });
    }
    emit(sum, job.total.destination(place), 0, column);
  });
}

}  // namespace

void sum_head_groups(Context& ctx, const delta::GroupSumJob& job) {
  const bool grouped = have_whole_groups({job.total});
  const Matrix rows{nullptr, DType::f32, job.rows(), job.total.width, job.total.width};
  launch(ctx, "sum_head_groups", grouped ? sum_groups_kernel<kGroupWidth> : sum_groups_kernel<1>,
         elementwise_shape(ctx, rows.elements() / (grouped ? kGroupWidth : 1)), job, rows);
}

}  // namespace amaxis::cuda
