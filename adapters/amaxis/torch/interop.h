#pragma once

// torch's tensors, stream and allocator as amaxis sees them.

#include <ATen/core/Tensor.h>

#include "amaxis/core/context.h"
#include "amaxis/core/tensor_view.h"

namespace amaxis::nn {

/// The same memory. An undefined tensor gives an absent view; one that amaxis cannot describe, such
/// as FP64 or sparse, is an error.
TensorView view_of(const at::Tensor& tensor);

/// This thread's context for the device's current stream. It takes memory from torch's allocator.
/// Ask again after changing the stream.
Context& current_context(at::Device device);

/// Chooses the kernels of all later calls, on every thread.
void set_cuda_kernels(CudaKernels kernels);

}  // namespace amaxis::nn
