#pragma once

// A handle is a tensor that stands for a C++ object, and owns it. Autograd and torch.compile pass
// it on, save it and free it as they do any tensor, and the object goes with the last alias.

#include <ATen/core/Tensor.h>

#include <any>
#include <memory>

namespace amaxis::nn {

/// Long [1] on the CPU. A copy of it works too, but only while the original lives.
at::Tensor make_handle(std::any object);

/// Empty if `handle` stands for nothing.
std::any object_of(const at::Tensor& handle);

/// Null unless `handle` was made from a `std::shared_ptr<T>`.
template <typename T>
std::shared_ptr<T> held_by(const at::Tensor& handle) {
  const std::any object = object_of(handle);
  const auto* const held = std::any_cast<std::shared_ptr<T>>(&object);
  return held != nullptr ? *held : nullptr;
}

}  // namespace amaxis::nn
