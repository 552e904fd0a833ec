#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

namespace amaxis::tools {

/// A linear warm-up over a tenth of the steps, then a cosine down to a tenth of the peak. Steps
/// count from 1.
inline float learning_rate_at(std::int64_t step, std::int64_t steps, double peak) {
  const auto warm_up = static_cast<double>(steps / 10);  // NOLINT(bugprone-integer-division)
  if (step <= warm_up) return static_cast<float>(peak * step / warm_up);
  const double progress = (step - warm_up) / (steps - warm_up);
  const double cosine = 0.5 + 0.5 * std::cos(std::numbers::pi * progress);
  return static_cast<float>(peak * (0.1 + 0.9 * cosine));
}

}  // namespace amaxis::tools
