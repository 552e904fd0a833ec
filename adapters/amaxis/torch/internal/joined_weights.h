#pragma once

// A layer's matrix may be two parameters, one above the other, as an MLP's gate and up are.

#include <span>

#include "amaxis/torch/internal/autograd.h"

namespace amaxis::nn {

/// The positions of the parameters that go below the one before them.
using LowerHalves = std::span<const std::size_t>;

struct JoinedWeights {
  std::vector<TensorView> views;
  Tensors copies;  // of the halves that are not neighbours in memory
};

JoinedWeights join_weights(const Tensors& weights, LowerHalves lower_halves);

/// The views that the layer writes. If a half of `gradients` is wanted, both halves become parts of
/// one new tensor, which `kept` holds. `weights` give the shapes.
std::vector<TensorView> join_gradients(std::span<at::Tensor> gradients, const Tensors& weights,
                                       LowerHalves lower_halves, Tensors& kept);

}  // namespace amaxis::nn
