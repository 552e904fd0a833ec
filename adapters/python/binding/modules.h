#pragma once

// The adapter's modules, behind one interface.

#include <functional>
#include <memory>
#include <string>

#include "amaxis/torch/fp8_module.h"
#include "options.h"

namespace amaxis::python {

struct AnyModule {
  /// `structure` is the handle of a plan, the offsets of experts, or undefined.
  using Forward = std::function<at::Tensor(const at::Tensor& x, const at::Tensor& structure)>;

  std::shared_ptr<nn::LayerOwner> owner;
  std::shared_ptr<torch::nn::Module> module;  // the same object
  Forward forward;
};

/// `kind` is the name of a class in amaxis.nn, and `options` has all of its arguments.
AnyModule make_module(std::string_view kind, const Recipe& recipe, const std::string& name,
                      const Options& options);

}  // namespace amaxis::python
