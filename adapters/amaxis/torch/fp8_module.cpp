#include "amaxis/torch/fp8_module.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>

#include "amaxis/core/error.h"
#include "amaxis/optim_hooks/saved_state.h"
#include "amaxis/torch/internal/joined_weights.h"
#include "amaxis/torch/internal/layer_parts.h"
#include "amaxis/torch/internal/layer_use.h"
#include "amaxis/torch/internal/loan.h"
#include "amaxis/torch/internal/stream_order.h"

namespace amaxis::nn {
namespace {

constexpr const char* kScalingKey = "amaxis_scaling";  // u8: a safetensors file

constexpr std::int64_t kNoVersion = -1;  // of tensors that were made in inference mode

bool same_memory(const TensorView& a, const TensorView& b) {
  return a.data() == b.data() && a.dtype() == b.dtype() && a.device() == b.device() &&
         a.shape() == b.shape() && a.strides() == b.strides();
}

}  // namespace

LayerOwner::LayerOwner(Recipe recipe, std::string name)
    : recipe_(std::move(recipe)),
      layer_name_(std::move(name)),
      use_(std::make_shared<LayerUse>()) {}

std::vector<at::Tensor> LayerOwner::memory() const {
  if (use_->loan != nullptr) return use_->loan->memory();
  return use_->last_lent ? std::vector<at::Tensor>() : weights();
}

at::Device LayerOwner::weights_device() const {
  const std::scoped_lock lock(use_->mutex);
  const std::vector<at::Tensor> tensors = memory();
  return tensors.empty() ? device_ : tensors.front().device();
}

std::shared_ptr<Layer> LayerOwner::layer(bool after_step) {
  const std::scoped_lock lock(use_->mutex);
  const std::vector<at::Tensor> tensors = memory();
  const at::Device device = tensors.empty() ? device_ : tensors.front().device();
  Context& ctx = current_context(device);
  take_over(use_->last_stream, device);
  if (!tensors.empty()) follow(ctx, tensors, after_step);
  if (loaded_) apply(ctx, std::exchange(loaded_, std::nullopt));
  return layer_;
}

std::vector<LayerOwner::Bound> LayerOwner::bound_to(const std::vector<at::Tensor>& tensors) {
  std::vector<Bound> bound(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i];
    if (!tensor.defined()) continue;
    const TensorView view = view_of(tensor);
    bound[i] = {tensor.storage(), view, tensor.is_inference() ? kNoVersion : tensor._version()};
  }
  return bound;
}

bool LayerOwner::has_moved(const std::vector<Bound>& now) const {
  return !std::ranges::equal(now, bound_, same_memory, &Bound::view, &Bound::view);
}

void LayerOwner::rebind(Context& ctx, const std::vector<at::Tensor>& tensors) {
  JoinedWeights joined = join_weights(tensors, use_->lower_halves);
  bind(ctx, joined.views, layer_);
  views_ = std::move(joined.views);
  joined_ = std::move(joined.copies);
  device_ = tensors.front().device();
  use_->needs_rebind = false;
}

void LayerOwner::release() {
  if (layer_) layer_->release_weights();
  use_->last_lent.emplace();
  bound_.clear();
  joined_.clear();
}

void LayerOwner::follow(Context& ctx, const std::vector<at::Tensor>& tensors, bool after_step) {
  std::vector<Bound> now = bound_to(tensors);
  const bool hooked = !use_->hooks.expired();
  const bool edited =
      !bound_.empty() && !std::ranges::equal(now, bound_, {}, &Bound::version, &Bound::version);
  // Some optimizers, such as SGD, update weights and leave their versions. Rebinding recasts.
  const bool may_have_changed = (use_->has_trained && !hooked) || now.front().version == kNoVersion;
  const bool is_stale = use_->needs_rebind || (edited && !joined_.empty());
  if (may_have_changed || is_stale || has_moved(now)) rebind(ctx, tensors);
  bound_ = std::move(now);
  if (!edited) return;
  for_each_part(*layer_, [&](auto& part) {
    // An edit between steps, such as a new initialisation, may not fit the old scale.
    hooked && !after_step ? part.weights_replaced(ctx) : part.weights_changed();
  });
}

void LayerOwner::rename(std::string name) {
  part_from_original();
  loaded_.reset();
  layer_name_ = std::move(name);
}

void LayerOwner::follow_move() {
  if (!layer_) return;
  try {
    layer();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // A module may rest where it cannot run, such as in FP64. Its next use is refused.
  }
}

void LayerOwner::part_from_original() {
  loaded_ = scaling_state();
  use_ = std::make_shared<LayerUse>();
  layer_.reset();
  bound_.clear();
}

std::optional<TensorFile> LayerOwner::scaling_state() const {
  if (!layer_) return loaded_;
  const std::scoped_lock lock(use_->mutex);
  take_over(use_->last_stream, device_);
  TensorFile file;
  save_scaling_state(current_context(device_), *layer_, file);
  return file;
}

// Only a new layer knows all that its state starts from, such as a router's bias and loads.
TensorFile LayerOwner::initial_state(Context& ctx) const {
  std::shared_ptr<Layer> unused;
  bind(ctx, views_, unused);
  TensorFile file;
  save_scaling_state(ctx, *unused, file);
  return file;
}

// Weights that come without a state are not those that the present state has observed.
void LayerOwner::apply(Context& ctx, const std::optional<TensorFile>& state) {
  const TensorFile file = state ? *state : initial_state(ctx);
  load_scaling_state(ctx, *layer_, std::span(&file, 1));
}

void LayerOwner::save_scaling(torch::serialize::OutputArchive& archive) const {
  const std::optional<TensorFile> state = scaling_state();
  if (!state) return;
  std::vector<std::byte> bytes = state->serialize();
  archive.write(kScalingKey, at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).clone(),
                /*is_buffer=*/true);
}

std::optional<TensorFile> LayerOwner::read_scaling(torch::serialize::InputArchive& archive) const {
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
  return state;
}

void LayerOwner::set_scaling(std::optional<TensorFile> state) {
  if (!layer_) {
    loaded_ = std::move(state);
    return;
  }
  follow_move();
  const std::scoped_lock lock(use_->mutex);
  take_over(use_->last_stream, device_);
  apply(current_context(device_), state);
}

}  // namespace amaxis::nn
