// What the forward kernels share: which rows and keys a block takes, and how its results leave.
#pragma once

#include "amaxis/attention/cuda/softmax.h"
#include "amaxis/attention/cuda/tiles.h"

namespace amaxis::cuda {

template <int Rows, int Keys>
struct ForwardAssignment : Assignment {
  Span visible[Rows];  // rows past the end repeat the last

  // Takes one split of a row share. All threads must call. False if there is nothing to do.
  __device__ __forceinline__ bool assign(const flash::ForwardJob& job, unsigned share) {
    const int splits = job.partials.splits;
    const auto [own, own_rows] = flash::row_share(job.in.layout, share, Rows);
    if (own_rows.empty()) return false;
    for (int row = threadIdx.x; row < Rows; row += blockDim.x) {
      visible[row] = own.visible_keys(min(own_rows.begin + row, own_rows.end - 1));
    }
    publish(own, own_rows,
            flash::split_of(own.keys_seen_by_any(own_rows), blockIdx.x % splits, splits, Keys));
    return true;
  }

  __device__ __forceinline__ int key_tiles() const { return keys.tiles(Keys); }
  __device__ __forceinline__ Span key_tile(int tile) const { return keys.tile(tile, Keys); }
};

template <int Rows, int Columns>
struct ForwardResults {
  StagedTile<Rows, Columns> sums;
  flash::Softmax softmax[Rows];

  // Takes one warp's part, which starts at `corner`.
  template <class Sums, class Running>
  __device__ __forceinline__ void stage(Sums& own_sums, const Running& running, Corner corner) {
    own_sums.store(sums, corner.row, corner.column);
    unrolled<Sums::kHeldRows>([&](int held) {
      const flash::Softmax finished = running.finished(held);
      const bool first_holder = corner.column == 0 && lane_index() % 4 == 0;
      if (first_holder) softmax[corner.row + Sums::row(held)] = finished;
    });
  }

  // By the block's first `threads` threads, after a barrier.
  __device__ __forceinline__ void deliver(const flash::ForwardJob& job, const Assignment& work,
                                          int threads) const {
    const Segment segment = work.segment(job.in);
    const Span rows = work.rows;
    const int split = blockIdx.x % job.partials.splits;
    const auto target_of = [&](int row) {
      return RowTarget{job.sums_destination(segment, rows.begin + row, split),
                       job.sums_factor(softmax[row])};
    };
    emit_rows(sums, rows.size(), job.in.v.width, target_of, threads);
    for (int row = threadIdx.x; row < rows.size(); row += threads) {
      job.deliver_softmax(segment, rows.begin + row, split, softmax[row]);
    }
  }
};

}  // namespace amaxis::cuda
