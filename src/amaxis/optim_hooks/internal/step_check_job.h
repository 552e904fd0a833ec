#pragma once

#include <cfloat>
#include <cmath>

#include "amaxis/core/context.h"
#include "amaxis/optim_hooks/internal/chunks.h"

namespace amaxis {

/// The layout of `StepCheck::device_values`.
struct Verdict {
  float norm;
  float factor;
  float skip;
};

/// As many gradients as fit in one kernel's arguments, so that no table is uploaded.
struct GradientBatch {
  static constexpr int kCapacity = 120;

  ChunkedTensor tensors[kCapacity];
  std::int64_t count = 0;
  std::int64_t chunks = 0;

  AMAXIS_PORTABLE Matrix chunk(std::int64_t index) const {
    return tensors[owner_of(index, tensors, count)].row_of(index);
  }
};

/// An FP64 sum of squares in FP32, which every transport can add. It goes into the one of three
/// ranges where its sum over ranks stays a normal number.
struct WideSum {
  float small;
  float medium;
  float large;  // also NaN and infinity

  static constexpr double kShift = 0x1p190;

  AMAXIS_PORTABLE static WideSum of(double sum) {
    if (sum < 0x1p-90) return {static_cast<float>(sum * kShift), 0.0f, 0.0f};
    if (sum < 0x1p80) return {0.0f, static_cast<float>(sum), 0.0f};
    return {0.0f, 0.0f, static_cast<float>(sum / kShift)};
  }
  AMAXIS_PORTABLE double value() const { return small / kShift + medium + large * kShift; }
};

/// Squares are summed in FP64, where those of FP32 values can neither overflow nor underflow.
struct DecideJob {
  const double* sums;  // one per chunk
  std::int64_t chunks;
  float clip;
  Verdict* verdict;
  Verdict* to_apply;  // null, or takes the factor and leaves 1 in `verdict`

  // With a group of ranks, share_sums writes this, and decide_step reads it in place of `sums`.
  WideSum* of_ranks = nullptr;
  std::int64_t own_chunks = 0;  // the others are of gradients that another rank counts
};

/// What another rank counts matters here only if it is not finite.
AMAXIS_PORTABLE void record_share(const DecideJob& job, double own, double elsewhere) {
  *job.of_ranks = WideSum::of(elsewhere <= DBL_MAX ? own : elsewhere);
}

AMAXIS_PORTABLE void record_verdict(const DecideJob& job, double sum_of_chunks) {
  const double norm = sqrt(job.of_ranks != nullptr ? job.of_ranks->value() : sum_of_chunks);
  Verdict verdict{static_cast<float>(norm), 0.0f, 1.0f};
  if (norm <= DBL_MAX) {
    const bool clips = job.clip > 0 && norm > job.clip;
    verdict.norm = norm < FLT_MAX ? static_cast<float>(norm) : FLT_MAX;
    verdict.factor = clips ? static_cast<float>(job.clip / norm) : 1.0f;
    verdict.skip = 0.0f;
  }
  if (job.to_apply != nullptr) {
    *job.to_apply = verdict;
    verdict.factor = 1.0f;
  }
  *job.verdict = verdict;
}

namespace cpu {
void sum_squares(Context& ctx, const GradientBatch& batch, double* sums);
void share_sums(Context& ctx, const DecideJob& job);
void decide_step(Context& ctx, const DecideJob& job);
void apply_verdict(Context& ctx, const GradientBatch& batch, const Verdict* verdict);
}  // namespace cpu

namespace cuda {
void sum_squares(Context& ctx, const GradientBatch& batch, double* sums);
void share_sums(Context& ctx, const DecideJob& job);
void decide_step(Context& ctx, const DecideJob& job);
void apply_verdict(Context& ctx, const GradientBatch& batch, const Verdict* verdict);
}  // namespace cuda

}  // namespace amaxis
