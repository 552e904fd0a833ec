#pragma once

// Plain float products with one matrix for each head. Activations are [tokens, heads, size] and
// weights [heads, out, in], all of one type, with contiguous last axes.

#include "amaxis/core/context.h"
#include "amaxis/core/tensor_view.h"

namespace amaxis {

/// `y = x Wᵀ`
void project_heads(Context& ctx, const TensorView& x, const TensorView& weights,
                   const TensorView& y);

/// `x = y W`
void project_heads_back(Context& ctx, const TensorView& y, const TensorView& weights,
                        const TensorView& x);

/// `W = yᵀ x`, in any float type.
void sum_outer_products(Context& ctx, const TensorView& y, const TensorView& x,
                        const TensorView& weights, bool accumulates);

}  // namespace amaxis
