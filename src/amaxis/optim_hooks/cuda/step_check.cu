#include "amaxis/core/cuda/reduce.h"
#include "amaxis/optim_hooks/cuda/chunk_loop.h"
#include "amaxis/optim_hooks/internal/step_check_job.h"

namespace amaxis::cuda {
namespace {

static_assert(sizeof(GradientBatch) + sizeof(void*) <= 4096, "the limit on a kernel's arguments");

__global__ void sum_squares_kernel(GradientBatch batch, double* sums) {
  const Matrix chunk = batch.chunk(blockIdx.x);
  double sum = 0;
  for_each_in_chunk(chunk, is_vector_aligned(chunk.data), [&]<int Width>(GroupOf<Width>, int at) {
    const auto gradient = load_group<Width>(chunk, 0, at);
    unrolled<Width>([&](int i) { sum += static_cast<double>(gradient[i]) * gradient[i]; });
  });
  sum = block_reduce(sum, Sum{});
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// The whole block calls this.
__device__ double sum_of_chunks(const DecideJob& job, std::int64_t begin, std::int64_t end) {
  double sum = 0;
#pragma unroll 8
  for (std::int64_t chunk = begin + threadIdx.x; chunk < end; chunk += blockDim.x) {
    sum += job.sums[chunk];
  }
  return block_reduce(sum, Sum{});
}

__global__ void share_sums_kernel(DecideJob job) {
  const double own = sum_of_chunks(job, 0, job.own_chunks);
  const double elsewhere = sum_of_chunks(job, job.own_chunks, job.chunks);
  if (threadIdx.x == 0) record_share(job, own, elsewhere);
}

__global__ void decide_step_kernel(DecideJob job) {
  const double sum = sum_of_chunks(job, 0, job.of_ranks != nullptr ? 0 : job.chunks);
  if (threadIdx.x == 0) record_verdict(job, sum);
}

__global__ void apply_verdict_kernel(GradientBatch batch, const Verdict* verdict) {
  const float factor = verdict->factor;
  const bool skip = verdict->skip != 0;
  if (factor == 1.0f) return;
  const Matrix chunk = batch.chunk(blockIdx.x);
  for_each_in_chunk(chunk, is_vector_aligned(chunk.data), [&]<int Width>(GroupOf<Width>, int at) {
    const auto gradient = load_group<Width>(chunk, 0, at);
    emit(make_group<Width>([&](int i) { return skip ? 0.0f : gradient[i] * factor; }), {chunk}, 0,
         at);
  });
}

}  // namespace

void sum_squares(Context& ctx, const GradientBatch& batch, double* sums) {
  launch(ctx, "sum_squares", sum_squares_kernel, chunk_shape(batch.chunks), batch, sums);
}

void share_sums(Context& ctx, const DecideJob& job) {
  launch(ctx, "share_sums", share_sums_kernel, {.grid = 1, .block = 512}, job);
}

void decide_step(Context& ctx, const DecideJob& job) {
  launch(ctx, "decide_step", decide_step_kernel, {.grid = 1, .block = 512}, job);
}

void apply_verdict(Context& ctx, const GradientBatch& batch, const Verdict* verdict) {
  launch(ctx, "apply_verdict", apply_verdict_kernel, chunk_shape(batch.chunks), batch, verdict);
}

}  // namespace amaxis::cuda
