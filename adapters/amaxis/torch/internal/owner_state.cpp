#include "amaxis/torch/internal/owner_state.h"

#include <ATen/ATen.h>

#include "amaxis/core/error.h"
#include "amaxis/torch/internal/layer_use.h"

namespace amaxis::nn {
namespace {

constexpr const char* kModuleKey = "amaxis.module";
constexpr const char* kPaddingKey = "amaxis.padding";

// Saved tensors have these sizes, so they must never change.
constexpr std::int64_t kHeaderBytesPerProjection = 3072;
constexpr std::int64_t kSizeStep = 4096;

std::vector<std::byte> padded_bytes(TensorFile file) {
  std::int64_t room = kHeaderBytesPerProjection * std::ssize(read_scaling_state(file));
  for (const std::string& name : file.names()) {
    room += file.at(name).bytes();
  }
  std::string& padding = file.metadata()[kPaddingKey];
  const std::int64_t unpadded = std::ssize(file.serialize());
  const std::int64_t steps = (std::max(room, unpadded) + kSizeStep - 1) / kSizeStep;
  // A header's length is a multiple of 8, and the tensors' need not be.
  padding.assign((steps * kSizeStep - unpadded) / 8 * 8, ' ');
  return file.serialize();
}

}  // namespace

bool OwnerState::is_made_on(at::Device device) const {
  const std::scoped_lock lock(owner_.use_->mutex);
  return owner_.layer_ && owner_.device_ == device;
}

std::vector<SavedLayer> OwnerState::read() const {
  return read_scaling_state(owner_.scaling_state().value_or(TensorFile()));
}

bool OwnerState::has_cast_shard(std::size_t projection) const {
  const std::scoped_lock lock(owner_.use_->mutex);
  return owner_.layer_ && owner_.layer_->linears().at(projection)->has_cast_shard();
}

at::Tensor OwnerState::save() {
  const std::scoped_lock lock(owner_.use_->mutex);
  follow_saved_tensor();
  TensorFile file = owner_.scaling_state().value_or(TensorFile());
  file.metadata()[kModuleKey] = owner_.layer_name_;
  std::vector<std::byte> bytes = padded_bytes(std::move(file));
  const c10::InferenceMode with_versions(false);
  saved_ = at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).clone();
  saved_version_ = saved_._version();
  return saved_;
}

void OwnerState::load(const at::Tensor& bytes) {
  const std::scoped_lock lock(owner_.use_->mutex);
  const at::Tensor dense = bytes.to(at::kCPU, at::kByte).contiguous();
  saved_.reset();
  const TensorFile file =
      TensorFile::parse({static_cast<const std::byte*>(dense.data_ptr()), dense.nbytes()});
  const auto saved_name = file.metadata().find(kModuleKey);
  if (saved_name == file.metadata().end()) throw Error("it is not a module's scaling state");
  LoadOptions options;
  for (const SavedLayer& saved : read_scaling_state(file)) {
    if (!saved.name.starts_with(saved_name->second)) continue;
    options.renamed[saved.name] = owner_.layer_name_ + saved.name.substr(saved_name->second.size());
  }
  owner_.release();
  load_scaling_state(current_context(owner_.device_), *owner_.layer(), std::span(&file, 1),
                     options);
}

void OwnerState::reset() {
  const std::scoped_lock lock(owner_.use_->mutex);
  saved_.reset();
  owner_.layer();
  owner_.apply(current_context(owner_.device_), std::nullopt);
}

void OwnerState::follow_saved_tensor() {
  const std::scoped_lock lock(owner_.use_->mutex);
  if (!saved_.defined() || saved_._version() == saved_version_) return;
  try {
    load(at::Tensor(saved_));
  } catch (const Error& error) {  // as after a moving average of a whole state dict
    TORCH_WARN_ONCE("amaxis: layer '", owner_.layer_name_,
                    "' keeps its scaling state, as what was ",
                    "written to its _extra_state is none: ", error.what());
  }
}

}  // namespace amaxis::nn
