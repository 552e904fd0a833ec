#pragma once

// Conditions on tensors of heads and on sequence plans, which the attention operators share.

#include <initializer_list>
#include <optional>
#include <string_view>

#include "amaxis/core/internal/check.h"
#include "amaxis/core/internal/heads.h"
#include "amaxis/core/internal/sequences.h"
#include "amaxis/core/sequence_plan.h"

namespace amaxis {

/// Kernels count a sequence's rows in 32 bits.
constexpr std::int64_t kMaxSequenceRows = std::int64_t{1} << 30;

/// A float tensor [tokens, heads, width] or [outer, tokens, heads, width], not checked.
Heads heads_of(const TensorView& view);

/// `view` with a last axis of one element, so that one number a head is a tensor of heads too.
TensorView with_unit_axis(const TensorView& view);

/// A float tensor of this rank with a contiguous last axis of 1 to `max_width` elements.
Heads check_heads(const Check& check, std::string_view name, const TensorView& view, int rank,
                  int max_width);

/// The same, of this dtype and shape.
Heads check_heads_like(const Check& check, std::string_view name, const TensorView& view,
                       DType dtype, const Shape& shape);
Heads check_heads_result(const Check& check, std::string_view name, const TensorView& view,
                         DType dtype, const Shape& shape);

/// Of any float type. It may be left out.
Heads check_heads_gradient(const Check& check, std::string_view name, const Output& output,
                           const Shape& shape);

/// A plan on the context's device, of `tokens` tokens.
Sequences check_plan(const Check& check, std::string_view name, const SequencePlan& plan,
                     std::string_view tensor_name, std::int64_t tokens);

/// The sequences of a tensor [batch, length, ...].
Sequences check_batch(const Check& check, std::string_view name, const TensorView& view);

/// FP32, with one number for each row of a tensor of heads that has the shape `rows`.
Heads check_per_head(const Check& check, std::string_view name, const TensorView& view,
                     const Shape& rows);

/// Finite, or else 1 / sqrt(width) if left out.
float check_scale(const Check& check, std::optional<float> scale, std::int64_t width);

}  // namespace amaxis
