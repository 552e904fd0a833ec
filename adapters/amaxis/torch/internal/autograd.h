#pragma once

// One autograd function for all operators, which supply closures.

#include <functional>
#include <vector>

#include "amaxis/torch/interop.h"

namespace amaxis::nn {

/// Optional tensors are undefined.
using Tensors = std::vector<at::Tensor>;

struct BackwardCall {
  Context& ctx;
  const Tensors& saved;
  const Tensors& upstream;  // zeros for outputs that the loss does not use
  /// One for each input: uninitialised memory to write, or undefined if it is not wanted.
  Tensors& gradients;
};

struct ForwardResult {
  Tensors outputs;
  /// Tensors that backward reads. torch refuses the backward pass if one was changed in place.
  Tensors saved{};
  /// Must not hold an output, which would keep the graph alive for ever. It is saved and freed as a
  /// tensor is, so recomputation frees what it holds.
  std::function<void(const BackwardCall&)> backward{};
};

/// Whether the call may belong to training, as it does not under a NoGradGuard.
bool in_grad_mode();
bool needs_gradient(const Tensors& inputs, std::size_t position);
bool needs_gradients(const Tensors& inputs);

/// Runs `forward`, and records it in the graph if any input needs a gradient. The first input is
/// defined, and gives the device.
Tensors differentiable(const Tensors& inputs,
                       const std::function<ForwardResult(Context&)>& forward);

/// For a loss, which finds its gradients in the forward pass: uninitialised memory for those that
/// are needed. Saved as they are, they go with `scale_saved_gradients` as the backward pass.
Tensors early_gradients(const Tensors& inputs);
void scale_saved_gradients(const BackwardCall& call);

/// In the autocast type, if that is on.
at::Tensor autocast(const at::Tensor& tensor);

/// `tensor` itself if its last axis is contiguous, and otherwise a copy.
at::Tensor with_contiguous_last_axis(const at::Tensor& tensor);

/// The same, for a tensor whose leading axes must also merge into evenly spaced rows.
at::Tensor with_even_rows(const at::Tensor& tensor);

}  // namespace amaxis::nn
