#pragma once

// Conditions that the stateless operators share.

#include <initializer_list>
#include <string_view>

#include "amaxis/core/internal/check.h"
#include "amaxis/core/internal/destination.h"
#include "amaxis/layers/internal/indices.h"

namespace amaxis {

/// Float rows, of at least one axis.
Matrix check_activation(const Check& check, std::string_view name, const TensorView& view);

/// Contiguous i32 or i64, one for each of `rows`.
Indices check_indices(const Check& check, std::string_view name, const TensorView& view,
                      std::int64_t rows);

/// Float rows of this shape.
Destination check_result(const Check& check, std::string_view name, const Output& output,
                         const Shape& shape);

/// The same, but it may be left out.
Destination check_gradient(const Check& check, std::string_view name, const Output& output,
                           const Shape& shape);

/// The same, but contiguous, and returned as a single row.
Destination check_weight_gradient(const Check& check, std::string_view name, const Output& output,
                                  const Shape& shape);

struct NamedTensor {
  std::string_view name;
  const TensorView& view;
};

/// Refuses an output that shares memory with any of `others`.
void check_apart(const Check& check, std::string_view name, const Output& output,
                 std::initializer_list<NamedTensor> others);

/// Gives a contiguous output the value of a sum of no terms.
void emit_empty_sum(Context& ctx, const Output& output);

}  // namespace amaxis
