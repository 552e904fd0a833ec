#pragma once

// How backward is cut into tasks. Either one task takes a whole segment, with five products for
// each tile; or, when segments are too few for the threads, some tasks own keys and others own
// rows, with seven. Both add every sum up in the same order, so the thread count changes no bit.

#include <algorithm>

#include "amaxis/attention/cpu/gather.h"

namespace amaxis::cpu {

/// Rows that are packed at a time: whole register tiles, and whole pairs.
constexpr int kBackwardRows = 96;

struct BackwardShare {
  Segment segment;
  Span rows;
  Span keys;
  bool query_gradients;
  bool key_gradients;
};

class BackwardPlan {
 public:
  BackwardPlan(const flash::BackwardJob& job, int threads)
      : layout_(job.in.layout),
        block_keys_(keys_per_block(job.in)),
        fused_(job.gradients.of_queries() && job.gradients.of_keys() && fusing_is_faster(threads)),
        key_tasks_(job.gradients.of_keys() ? flash::key_shares(layout_, block_keys_) : 0),
        row_tasks_(job.gradients.of_queries() ? flash::row_shares(layout_, kTaskRows) : 0) {}

  std::int64_t tasks() const {
    return fused_ ? layout_.queries.count * layout_.kv_heads : key_tasks_ + row_tasks_;
  }

  /// The most rows whose gradient one task sums.
  std::int64_t task_rows() const { return fused_ ? layout_.longest_segment() : kTaskRows; }

  BackwardShare operator[](std::int64_t task) const {
    if (fused_) {
      const Segment segment(layout_, task / layout_.kv_heads, task % layout_.kv_heads);
      return {segment, segment.rows(), segment.keys(), true, true};
    }
    if (task < key_tasks_) {
      const flash::Share keys = flash::key_share(layout_, task, block_keys_);
      return {keys.segment, keys.segment.rows(), keys.span, false, true};
    }
    const flash::Share rows = flash::row_share(layout_, task - key_tasks_, kTaskRows);
    return {rows.segment, rows.span, rows.segment.keys(), true, false};
  }

 private:
  static constexpr int kTaskRows = 5 * kBackwardRows;

  bool fusing_is_faster(int threads) const {
    double largest = 1;
    double total = 0;
    for (std::int64_t sequence = 0; sequence < layout_.queries.count; ++sequence) {
      const double pairs = 1.0 * layout_.queries.length(sequence) * layout_.keys.length(sequence);
      largest = std::max(largest, pairs);
      total += pairs * layout_.kv_heads;
    }
    return 5 * std::ceil(total / largest / threads) * largest <= 7 * total / threads;
  }

  const flash::Layout& layout_;
  int block_keys_;
  bool fused_;
  std::int64_t key_tasks_;
  std::int64_t row_tasks_;
};

}  // namespace amaxis::cpu
