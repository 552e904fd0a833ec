#pragma once

// The norm, the gates and the loss as autograd functions. Shapes and options are those of the
// operators.

#include "amaxis/ops/cross_entropy.h"
#include "amaxis/ops/rms_norm.h"
#include "amaxis/ops/swiglu.h"
#include "amaxis/torch/interop.h"

namespace amaxis::nn {

/// In x's type, also under autocast.
at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight,
                    const RmsNormOptions& options = {});

/// `function(gate) * up`.
at::Tensor gated(const at::Tensor& gate, const at::Tensor& up,
                 GateFunction function = GateFunction::silu);

/// An FP32 scalar. The logits' gradient is computed here too, in their type, and the backward pass
/// only multiplies it by the loss's.
at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& targets,
                         const CrossEntropyOptions& options = {});

}  // namespace amaxis::nn
