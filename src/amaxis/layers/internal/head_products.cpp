#include "amaxis/layers/internal/head_products.h"

#include <algorithm>

#include "amaxis/layers/internal/operand.h"

namespace amaxis {
namespace {

Matrix one_head(const TensorView& tensor, int axis, std::int64_t head) {
  const TensorView view = tensor.select(axis, head);
  return {view.data(), view.dtype(), view.size(0), view.size(1),
          std::max(view.stride(0), view.size(1))};
}

void multiply_heads(Context& ctx, const TensorView& from, const TensorView& weights,
                    bool sums_weight_columns, const TensorView& to) {
  for (std::int64_t head = 0; head < weights.size(0); ++head) {
    multiply(ctx, {.a = {one_head(from, 1, head)},
                   .b = {one_head(weights, 0, head), sums_weight_columns},
                   .k = from.size(2),
                   .c = one_head(to, 1, head)});
  }
}

}  // namespace

void project_heads(Context& ctx, const TensorView& x, const TensorView& weights,
                   const TensorView& y) {
  multiply_heads(ctx, x, weights, /*sums_weight_columns=*/true, y);
}

void project_heads_back(Context& ctx, const TensorView& y, const TensorView& weights,
                        const TensorView& x) {
  multiply_heads(ctx, y, weights, /*sums_weight_columns=*/false, x);
}

void sum_outer_products(Context& ctx, const TensorView& y, const TensorView& x,
                        const TensorView& weights, bool accumulates) {
  for (std::int64_t head = 0; head < weights.size(0); ++head) {
    multiply(ctx, {.a = {one_head(y, 1, head), /*k_major=*/false},
                   .b = {one_head(x, 1, head), /*k_major=*/false},
                   .k = x.size(0),
                   .c = one_head(weights, 0, head),
                   .accumulate = accumulates});
  }
}

}  // namespace amaxis
