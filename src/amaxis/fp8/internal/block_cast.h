#pragma once

// What the back ends share of casts with many scales. Both work on tiles of kScaleBlock squared.

#include "amaxis/fp8/internal/backend.h"

namespace amaxis {

/// Writes the scale that line `line` of the matrix has in its block `block`, if that tile is the
/// one to do so: lines or blocks may share a scale.
AMAXIS_PORTABLE void publish_scale(const Scales& scales, std::int64_t line, std::int64_t block,
                                   float scale) {
  const bool repeats = (scales.per == ScalePer::row && block > 0) ||
                       (scales.per == ScalePer::tile && line % kScaleBlock > 0);
  if (scales.data != nullptr && !repeats) scales.at(line, block) = scale;
}

/// Lines without elements still have a scale if scales are per row. It is 1.
AMAXIS_PORTABLE void publish_empty_line(const QuantizeJob& job, std::int64_t line) {
  if (job.scales.per != ScalePer::row) return;
  publish_scale(job.x.rows > 0 ? job.scales : job.transposed_scales, line, 0, 1.0f);
}

}  // namespace amaxis
