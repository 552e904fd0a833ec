#pragma once

// What a cast loses, measured from the tensor and the scales that it was cast with.

#include "amaxis/fp8/internal/backend.h"

namespace amaxis {

/// Starts as zero bytes. The second group counts a finite value once for each cast of it.
struct CastLoss {
  float amax;           // of the finite values
  float largest_scale;  // a row or block of zeros has the placeholder 1, which does not count
  std::int64_t values;
  std::int64_t nans;
  std::int64_t infinities;

  std::int64_t cast;
  std::int64_t nonzero;
  std::int64_t saturated;
  std::int64_t flushed;
  double squares;  // FP64 holds the square of any FP32
  double squared_errors;
};

AMAXIS_PORTABLE CastLoss merged(const CastLoss& a, const CastLoss& b) {
  return {.amax = a.amax > b.amax ? a.amax : b.amax,
          .largest_scale = a.largest_scale > b.largest_scale ? a.largest_scale : b.largest_scale,
          .values = a.values + b.values,
          .nans = a.nans + b.nans,
          .infinities = a.infinities + b.infinities,
          .cast = a.cast + b.cast,
          .nonzero = a.nonzero + b.nonzero,
          .saturated = a.saturated + b.saturated,
          .flushed = a.flushed + b.flushed,
          .squares = a.squares + b.squares,
          .squared_errors = a.squared_errors + b.squared_errors};
}

/// `x` is not empty. Without any scales, only the values themselves are counted.
struct CastLossJob {
  Matrix x;
  DType format = DType::e4m3;
  Scales scales{};
  Scales transposed_scales{};  // of a second cast, of xᵀ
  CastLoss* total = nullptr;   // added to
};

/// The smallest quotient that saturates: rounding alone would have taken it past the largest code.
/// E4M3's tie goes down to its even code, and E5M2's goes up.
AMAXIS_PORTABLE constexpr float saturating_quotient(DType format) {
  return format == DType::e4m3 ? 0x1.d00002p8f : 0x1.ep15f;
}

namespace cpu {
void measure_cast(Context& ctx, const CastLossJob& job);
}
namespace cuda {
void measure_cast(Context& ctx, const CastLossJob& job);
}

}  // namespace amaxis
