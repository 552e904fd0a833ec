#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "amaxis/torch/fp8_module.h"

namespace amaxis::nn {

/// Who is using a module's layer, and how. Threads and backward passes share it.
struct LayerUse {
  static const std::shared_ptr<LayerUse>& of(const LayerOwner& owner) { return owner.use_; }

  std::recursive_mutex mutex;
  std::weak_ptr<const void> hooks;  // alive while a StepHooks recasts the weights at each step
  bool has_trained = false;
  std::optional<c10::Stream> last_stream;  // which the next one to use the layer waits for
  std::vector<std::size_t> lower_halves;   // as for `join_weights`

  // For a module whose parameters live elsewhere. See `Loan`.
  const Loan* loan = nullptr;
  std::optional<std::vector<at::Tensor>> last_lent;  // for their versions; empty once released
  bool needs_rebind = false;                         // which makes the next call cast the weights
};

}  // namespace amaxis::nn
