#include "amaxis/optim_hooks/cuda/chunk_loop.h"
#include "amaxis/optim_hooks/internal/adamw_job.h"

namespace amaxis::cuda {
namespace {

__global__ void begin_adamw_kernel(AdamWJob job) {
  begin_adamw_step(job);
}

__global__ void adamw_kernel(AdamWJob job) {
  if (job.verdict->skip != 0) return;
  const AdamWEntry entry = job.entries[owner_of(blockIdx.x, job.entries, job.count)];
  const Matrix gradients = entry.row_of(blockIdx.x);
  float* values = entry.value + entry.offset_of(blockIdx.x);
  float* first_moments = entry.first_moment + entry.offset_of(blockIdx.x);
  float* second_moments = entry.second_moment + entry.offset_of(blockIdx.x);

  const AdamWOptions options = job.options;
  const AdamWCoefficients step = *job.coefficients;
  const float clip_factor = job.verdict->factor;
  const float retention = entry.decays ? step.retention : 1.0f;

  const bool aligned = is_vector_aligned(gradients.data) && is_vector_aligned(values);
  for_each_in_chunk(gradients, aligned, [&]<int Width>(GroupOf<Width>, int at) {
    float value[Width];
    float first[Width];
    float second[Width];
    load_floats(values + at, value);
    load_floats(first_moments + at, first);
    load_floats(second_moments + at, second);
    const auto unclipped = load_group<Width>(gradients, 0, at);
    unrolled<Width>([&](int i) {
      const float gradient = unclipped[i] * clip_factor;
      first[i] = options.beta1 * first[i] + (1 - options.beta1) * gradient;
      second[i] = options.beta2 * second[i] + (1 - options.beta2) * gradient * gradient;
      const float direction = first[i] / (sqrtf(second[i]) * step.correction + options.epsilon);
      value[i] = value[i] * retention - step.step_size * direction;
    });
    store_floats(values + at, value);
    store_floats(first_moments + at, first);
    store_floats(second_moments + at, second);
  });
}

}  // namespace

void adamw_step(Context& ctx, const AdamWJob& job) {
  launch(ctx, "begin_adamw", begin_adamw_kernel, {.grid = 1, .block = 1}, job);
  if (job.chunks > 0) launch(ctx, "adamw", adamw_kernel, chunk_shape(job.chunks), job);
}

}  // namespace amaxis::cuda
