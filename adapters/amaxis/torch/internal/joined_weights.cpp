#include "amaxis/torch/internal/joined_weights.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "amaxis/core/error.h"

namespace amaxis::nn {
namespace {

bool is_lower_half(LowerHalves lower_halves, std::size_t position) {
  return std::ranges::find(lower_halves, position) != lower_halves.end();
}

TensorView joined_view(const at::Tensor& upper, const at::Tensor& lower, Tensors& copies) {
  if (!upper.defined() && !lower.defined()) return {};
  if (!upper.defined() || !lower.defined() || upper.sizes() != lower.sizes() ||
      upper.dtype() != lower.dtype() || upper.device() != lower.device()) {
    throw Error("a fused MLP's gate and up projections must have the same shape, type and device");
  }
  const TensorView top = view_of(upper);
  if (upper.is_contiguous() && lower.is_contiguous() &&
      view_of(lower).data() == top.data<std::byte>() + top.bytes()) {
    return {top.data(), top.dtype(), top.device(), top.shape().with(0, 2 * top.size(0))};
  }
  copies.push_back(at::cat({upper.detach(), lower.detach()}));
  return view_of(copies.back());
}

}  // namespace

JoinedWeights join_weights(const Tensors& weights, LowerHalves lower_halves) {
  JoinedWeights joined;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (is_lower_half(lower_halves, i)) {
      joined.views.back() = joined_view(weights[i - 1], weights[i], joined.copies);
    } else {
      joined.views.push_back(view_of(weights[i]));
    }
  }
  return joined;
}

std::vector<TensorView> join_gradients(std::span<at::Tensor> gradients, const Tensors& weights,
                                       LowerHalves lower_halves, Tensors& kept) {
  std::vector<TensorView> views;
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (!is_lower_half(lower_halves, i)) {
      views.push_back(view_of(gradients[i]));
      continue;
    }
    at::Tensor& upper = gradients[i - 1];
    at::Tensor& lower = gradients[i];
    const bool wants_upper = upper.defined();
    const bool wants_lower = lower.defined();
    if (!wants_upper && !wants_lower) continue;
    const at::TensorOptions options = (wants_upper ? upper : lower).options();
    upper = lower = at::Tensor();  // frees them first

    std::vector<std::int64_t> sizes = weights[i].sizes().vec();
    const std::int64_t rows = std::exchange(sizes[0], 2 * sizes[0]);
    const at::Tensor& both = kept.emplace_back(at::empty(sizes, options));
    if (wants_upper) upper = both.narrow(0, 0, rows);
    if (wants_lower) lower = both.narrow(0, rows, rows);
    views.back() = view_of(both);
  }
  return views;
}

}  // namespace amaxis::nn
