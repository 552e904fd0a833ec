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

/// Sets the layout's mask.
void check_mask(const Check& check, const AttentionOptions& options, Layout& layout);

}  // namespace amaxis::flash
