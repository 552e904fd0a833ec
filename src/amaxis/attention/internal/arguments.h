#pragma once

// Conditions that dense and paged attention share.

#include <optional>

#include "amaxis/attention/internal/job.h"
#include "amaxis/core/internal/head_arguments.h"

namespace amaxis::flash {

constexpr int kMaxDenseWidth = 256;

/// Sets the layout's heads. Its queries must be set already.
void check_head_counts(const Check& check, const TensorView& q, std::string_view k_name,
                       const TensorView& k, Layout& layout);

/// `width` is the length of the products that make a score.
float check_scale(const Check& check, std::optional<float> scale, std::int64_t width);

/// Sets the layout's mask.
void check_mask(const Check& check, const AttentionOptions& options, Layout& layout);

/// The shape of one number for each of a query's heads.
Shape without_last_axis(const Shape& shape);

/// FP32, one for each row of `out`.
Heads check_lse(const Check& check, const TensorView& lse, const TensorView& out);

}  // namespace amaxis::flash
