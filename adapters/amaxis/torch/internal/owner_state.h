#pragma once

// A module's scaling state as one tensor, for a Python state dict.

#include "amaxis/optim_hooks/saved_state.h"
#include "amaxis/torch/fp8_module.h"

namespace amaxis::nn {

/// The owner's layer has been made. Calls hold it for their thread.
class OwnerState {
 public:
  explicit OwnerState(LayerOwner& owner) : owner_(owner) {}

  bool is_made_on(at::Device device) const;
  std::vector<SavedLayer> read() const;
  /// `Linear::has_cast_shard` of one of the layer's Linears. It makes no stream wait.
  bool has_cast_shard(std::size_t projection) const;

  /// Byte [n]: a safetensors file, padded so that n depends on neither the values nor the recipe's
  /// spelling, since torch.distributed.checkpoint loads only into tensors of the saved size.
  at::Tensor save();
  /// Takes what `save` gave, under any name. It releases the weights, which a load replaces too.
  void load(const at::Tensor& bytes);
  /// Starts afresh. The weights must be on loan.
  void reset();

  /// A state dict's tensors alias the model, and some loaders just write to them. So if the latest
  /// result of `save` has been written to, this loads it, unless it is no longer a state.
  void follow_saved_tensor();

 private:
  LayerOwner& owner_;
  at::Tensor saved_;
  std::int64_t saved_version_ = 0;
};

}  // namespace amaxis::nn
