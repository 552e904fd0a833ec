// Two launches, each with a block for every part of the choices. The atomics only count, so their
// order does not matter.
#include <bit>

#include "amaxis/core/cuda/launch.h"
#include "amaxis/core/cuda/prefix_sum.h"
#include "amaxis/core/cuda/rows.h"
#include "amaxis/core/tensor.h"
#include "amaxis/ops/internal/token_order_jobs.h"

namespace amaxis::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBatch = 8;  // choices that a lane fetches at once

struct Sort {
  SortByExpertJob job;
  std::int64_t span;     // the choices of one warp: whole batches
  std::int32_t* counts;  // [parts, experts]
  int expert_bits;
};

// Calls visit(choice, expert, is_present) for this warp's choices, in order and with all its lanes.
template <class Visit>
__device__ __forceinline__ void for_each_choice(const Sort& sort, Visit visit) {
  const std::int64_t begin = (std::int64_t{blockIdx.x} * kWarps + warp_index()) * sort.span;
  const std::int64_t end = min(begin + sort.span, sort.job.count);
  for (std::int64_t first = begin; first < end; first += kBatch * kWarpSize) {
    const auto choice_at = [&](int i) { return first + i * kWarpSize + lane_index(); };
    std::int32_t experts[kBatch];
    unrolled<kBatch>(
        [&](int i) { experts[i] = choice_at(i) < end ? sort.job.chosen[choice_at(i)] : 0; });
    unrolled<kBatch>([&](int i) {
      if (first + i * kWarpSize < end) visit(choice_at(i), experts[i], choice_at(i) < end);
    });
  }
}

// A number for each warp and expert.
struct Tallies {
  std::int32_t of[kWarps][kMaxExperts];

  // Counts each warp's choices. Contains barriers.
  __device__ __forceinline__ void count(const Sort& sort) {
    std::int32_t* own = of[warp_index()];
    for (int expert = lane_index(); expert < sort.job.experts; expert += kWarpSize) {
      own[expert] = 0;
    }
    __syncwarp();
    for_each_choice(sort, [&](std::int64_t /*choice*/, std::int32_t expert, bool is_present) {
      if (is_present) atomicAdd(&own[sort.job.bucket_of(expert)], 1);
    });
    __syncthreads();
  }
};

__global__ void __launch_bounds__(kThreads) count_choices_kernel(Sort sort) {
  __shared__ Tallies tallies;
  tallies.count(sort);
  for (int expert = static_cast<int>(threadIdx.x); expert < sort.job.experts; expert += kThreads) {
    std::int32_t count = 0;
    unrolled<kWarps>([&](int warp) { count += tallies.of[warp][expert]; });
    sort.counts[blockIdx.x * sort.job.experts + expert] = count;
  }
}

// Sums one expert's counts over the parts. They are few, so each block does so for itself.
__device__ __forceinline__ Prefix part_prefix(const Sort& sort, int expert) {
  Prefix prefix;
#pragma unroll 16
  for (unsigned part = 0; part < gridDim.x; ++part) {
    const std::int32_t count = sort.counts[part * sort.job.experts + expert];
    if (part < blockIdx.x) prefix.before += count;
    prefix.total += count;
  }
  return prefix;
}

// Replaces each warp's count for an expert by its first row, and writes the offsets.
__device__ __forceinline__ void find_first_rows(const Sort& sort, Tallies& tallies) {
  std::int32_t earlier_rows = 0;
  for (int first = 0; first < sort.job.experts; first += kThreads) {
    const int expert = first + static_cast<int>(threadIdx.x);
    const bool exists = expert < sort.job.experts;
    const Prefix parts = exists ? part_prefix(sort, expert) : Prefix{};
    const Prefix experts = block_prefix<kWarps>(parts.total);
    const std::int32_t offset = earlier_rows + experts.before;
    earlier_rows += experts.total;
    if (!exists) continue;

    if (blockIdx.x == 0) sort.job.offsets[expert] = offset;
    std::int32_t row = offset + parts.before;
    unrolled<kWarps>([&](int warp) {
      const std::int32_t count = tallies.of[warp][expert];
      tallies.of[warp][expert] = row;
      row += count;
    });
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) sort.job.offsets[sort.job.experts] = earlier_rows;
  __syncthreads();
}

// The mask of the present lanes that have this lane's bucket.
__device__ __forceinline__ unsigned peers_of(std::int32_t bucket, int bits, bool is_present) {
  unsigned peers = __ballot_sync(kFullWarp, is_present);
  for (int bit = 0; bit < bits; ++bit) {
    const bool is_set = (bucket >> bit & 1) != 0;
    const unsigned set = __ballot_sync(kFullWarp, is_set);
    peers &= is_set ? set : ~set;
  }
  return peers;
}

__global__ void __launch_bounds__(kThreads) place_choices_kernel(Sort sort) {
  __shared__ Tallies tallies;
  tallies.count(sort);
  find_first_rows(sort, tallies);

  std::int32_t* next_rows = tallies.of[warp_index()];
  for_each_choice(sort, [&](std::int64_t choice, std::int32_t expert, bool is_present) {
    const std::int32_t bucket = sort.job.bucket_of(expert);
    const unsigned peers = peers_of(bucket, sort.expert_bits, is_present);
    const int peers_before = __popc(peers & ((1u << lane_index()) - 1));
    if (is_present) sort.job.place(choice, expert, next_rows[bucket] + peers_before);
    __syncwarp();
    if (is_present && peers_before == 0) next_rows[bucket] += __popc(peers);
    __syncwarp();
  });
}

}  // namespace

void sort_by_expert(Context& ctx, const SortByExpertJob& job) {
  const std::int64_t part_size = job.part_size(kThreads * kBatch);
  const std::int64_t parts = ceil_div(job.count, part_size);
  const Tensor counts(ctx, DType::i32, {parts, job.experts});
  const auto last_expert = static_cast<unsigned>(job.experts - 1);
  const Sort sort{job, part_size / kWarps, counts.data<std::int32_t>(),
                  static_cast<int>(std::bit_width(last_expert))};
  const LaunchShape shape{.grid = linear_grid(parts), .block = kThreads};
  launch(ctx, "count_choices", count_choices_kernel, shape, sort);
  launch(ctx, "place_choices", place_choices_kernel, shape, sort);
}

}  // namespace amaxis::cuda
