#pragma once

#include "amaxis/attention/internal/job.h"

namespace amaxis::cpu {

/// With so few rows, packing the keys would cost more than their products.
constexpr int kMaxDecodeRows = 8;

inline bool is_decoded(const flash::Segment& segment) {
  return segment.rows().size() <= kMaxDecodeRows;
}

/// Forward for the segments that `is_decoded`.
void decode_forward(Context& ctx, const flash::ForwardJob& job);

}  // namespace amaxis::cpu
