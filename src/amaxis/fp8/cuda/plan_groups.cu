// One block checks all offsets, and only then follows them. Each thread plans a group at a time.
#include "amaxis/core/cuda/launch.h"
#include "amaxis/core/cuda/prefix_sum.h"
#include "amaxis/fp8/internal/groups.h"

namespace amaxis::cuda {
namespace {

constexpr int kThreads = 256;

// The whole block calls this.
__device__ bool has_valid_offsets(const PlanGroupsJob& job) {
  bool valid = job.offset(0) == 0 && job.offset(job.groups.count) == job.groups.rows;
  for (std::int64_t group = threadIdx.x; group < job.groups.count; group += kThreads) {
    valid = valid && job.offset(group) <= job.offset(group + 1);
  }
  return __syncthreads_and(valid) != 0;
}

__global__ void __launch_bounds__(kThreads) plan_groups_kernel(PlanGroupsJob job) {
  const RowGroups& groups = job.groups;
  const bool valid = has_valid_offsets(job);
  if (threadIdx.x == 0) groups.starts[0] = {0, 0};
  int planned_tiles = 0;
  for (int first = 0; first < groups.count; first += kThreads) {
    const int group = first + static_cast<int>(threadIdx.x);
    const bool exists = group < groups.count;
    const int first_row = valid && exists ? job.offset(group) : 0;
    const int end_row = valid && exists ? job.offset(group + 1) : 0;
    const int tiles = static_cast<int>(ceil_div(end_row - first_row, kGroupTile));
    const Prefix prefix = block_prefix<kThreads / kWarpSize>(tiles);
    const int end_tile = planned_tiles + prefix.before + tiles;
    planned_tiles += prefix.total;
    if (exists) groups.starts[group + 1] = {end_row, end_tile};
    for (int tile = end_tile - tiles; tile < end_tile; ++tile) {
      groups.tile_groups[tile] = group;
    }
  }
}

}  // namespace

void plan_groups(Context& ctx, const PlanGroupsJob& job) {
  launch(ctx, "plan_groups", plan_groups_kernel, {.grid = 1, .block = kThreads}, job);
}

}  // namespace amaxis::cuda
