#include "amaxis/torch/fp8_module.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "amaxis/core/error.h"
#include "amaxis/optim_hooks/saved_state.h"

namespace amaxis::nn {
namespace {

constexpr const char* kScalingKey = "amaxis_scaling";  // u8: a safetensors file

bool same_memory(const TensorView& a, const TensorView& b) {
  return a.data() == b.data() && a.dtype() == b.dtype() && a.device() == b.device() &&
         a.shape() == b.shape() && a.strides() == b.strides();
}

}  // namespace

const std::shared_ptr<Layer>& LayerOwner::layer() {
  const std::vector<at::Tensor> tensors = weights();
  std::vector<Bound> now;
  std::vector<TensorView> views;
  for (const at::Tensor& tensor : tensors) {
    views.push_back(view_of(tensor));
    // Tensors that were made in inference mode count no versions.
    const bool counts = tensor.defined() && !tensor.is_inference();
    now.push_back({tensor.defined() ? tensor.storage() : c10::Storage(), views.back(),
                   counts ? tensor._version() : 0});
  }
  Context& ctx = current_context(tensors.front().device());
  if (!std::ranges::equal(now, bound_, same_memory, &Bound::view, &Bound::view))
    bind(ctx, views, layer_);
  if (!std::ranges::equal(now, bound_, {}, &Bound::version, &Bound::version)) {
    std::ranges::for_each(layer_->linears(), &amaxis::Linear::weights_changed);
  }
  bound_ = std::move(now);
  device_ = tensors.front().device();
  if (loaded_) apply(ctx, std::exchange(loaded_, std::nullopt));
  return layer_;
}

void LayerOwner::follow_move() {
  // Any other type is refused when the module is used.
  const at::ScalarType type = weights().front().scalar_type();
  if (layer_ && (type == at::kFloat || type == at::kHalf || type == at::kBFloat16)) layer();
}

void LayerOwner::part_from_original() {
  loaded_ = scaling_state();
  layer_.reset();
  bound_.clear();
}

std::optional<TensorFile> LayerOwner::scaling_state() const {
  if (!layer_) return loaded_;
  TensorFile file;
  save_scaling_state(current_context(device_), layer_->linears(), file);
  return file;
}

// Weights that come without a state are not those that the present state has observed.
void LayerOwner::apply(Context& ctx, const std::optional<TensorFile>& state) {
  const std::vector<amaxis::Linear*> linears = layer_->linears();
  if (state) {
    load_scaling_state(ctx, linears, std::span(&*state, 1));
    return;
  }
  for (amaxis::Linear* linear : linears) {
    linear->scaling().write(ctx, initial_snapshot(linear->scaling().recipe()));
    linear->weights_changed();
  }
}

void LayerOwner::save_scaling(torch::serialize::OutputArchive& archive) const {
  const std::optional<TensorFile> state = scaling_state();
  if (!state) return;
  std::vector<std::byte> bytes = state->serialize();
  archive.write(kScalingKey, at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).clone(),
                /*is_buffer=*/true);
}

void LayerOwner::load_scaling(torch::serialize::InputArchive& archive) {
  std::optional<TensorFile> state;
  if (at::Tensor bytes; archive.try_read(kScalingKey, bytes, /*is_buffer=*/true)) {
    bytes = bytes.cpu().contiguous();
    state = TensorFile::parse({static_cast<const std::byte*>(bytes.data_ptr()), bytes.nbytes()});
    for (const SavedLayer& saved : read_scaling_state(*state)) {
      if (saved.name == layer_name_ || saved.name.starts_with(layer_name_ + ".")) continue;
      throw Error("layer '" + layer_name_ +
                  "': load: the scaling state was saved under another name");
    }
  }
  if (!layer_) {
    loaded_ = std::move(state);
    return;
  }
  layer();
  apply(current_context(device_), state);
}

}  // namespace amaxis::nn
