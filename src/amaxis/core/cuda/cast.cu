#include "amaxis/core/cuda/elementwise.h"
#include "amaxis/core/internal/cast_job.h"

namespace amaxis::cuda {
namespace {

template <class From, class To, int Width>
__global__ void cast_kernel(CastJob job) {
  for_each_group<Width>(job.to, [&](std::int64_t row, std::int64_t column) {
    float values[Width];
    load_floats(job.from.row<const From>(row) + column, values);
    write_group(job.to.row<To>(row) + column, values, job.accumulate);
  });
}

}  // namespace

void cast(Context& ctx, const CastJob& job) {
  CastJob work = job;
  if (job.from.is_contiguous() && job.to.is_contiguous()) {
    work.from = flattened(job.from);
    work.to = flattened(job.to);
  }
  const bool grouped = has_whole_groups(work.from) && has_whole_groups(work.to);
  const LaunchShape shape =
      elementwise_shape(ctx, work.to.elements() / (grouped ? kGroupWidth : 1));
  with_float_type(job.from.dtype, [&]<class From>(From) {
    with_float_type(job.to.dtype, [&]<class To>(To) {
      launch(ctx, "cast", grouped ? cast_kernel<From, To, kGroupWidth> : cast_kernel<From, To, 1>,
             shape, work);
    });
  });
}

}  // namespace amaxis::cuda
