#include "amaxis/torch/internal/tape.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "amaxis/core/error.h"
#include "amaxis/torch/internal/handles.h"

namespace amaxis::nn {
namespace {

thread_local Recorder* current_recorder = nullptr;

}  // namespace

Tape::Tape(const Tensors& given, std::function<void(const BackwardCall&)> pass)
    : inputs(given.size()), backward(std::move(pass)) {
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (given[i].defined()) inputs[i] = Input{given[i].sizes().vec(), given[i].options()};
  }
}

std::shared_ptr<Tape> Tape::of(const at::Tensor& handle) {
  if (std::shared_ptr<Tape> tape = held_by<Tape>(handle)) return tape;
  throw Error(
      "backward: a hook for saved tensors has replaced the forward pass's handle by a copy; "
      "activations in FP8 cannot be offloaded, so let the hook keep Long tensors of one element");
}

Tensors Tape::run(const Tensors& saved, const Tensors& upstream, const GradientTypes& types) const {
  Tensors gradients(inputs.size());
  for (std::size_t i = 0; i < std::min(types.size(), inputs.size()); ++i) {
    const std::optional<Input>& input = inputs[i];
    const std::optional<at::ScalarType>& type = types[i];
    if (input && type) gradients[i] = at::empty(input->sizes, input->options.dtype(type));
  }
  backward({current_context(upstream.front().device()), saved, upstream, gradients});
  return gradients;
}

Recorder::Recorder(std::vector<bool> wanted, bool grad_mode)
    : wanted_(std::move(wanted)), grad_mode_(grad_mode) {
  current_recorder = this;
}

Recorder::~Recorder() {
  current_recorder = nullptr;
}

Recorder* Recorder::current() {
  return current_recorder;
}

void Recorder::take(const Tensors& inputs, ForwardResult& result) {
  tape_ = std::make_shared<Tape>(inputs, std::move(result.backward));
  tape_->kept = std::move(result.saved);
}

at::Tensor Recorder::finish(const Tensors& again) {
  if (!tape_) return make_handle({});
  for (at::Tensor& saved : tape_->kept) {
    const auto is_saved = [&](const at::Tensor& tensor) { return tensor.is_same(saved); };
    const auto found = std::ranges::find_if(again, is_saved);
    tape_->comes_again_as.emplace_back();
    if (found == again.end()) continue;
    tape_->comes_again_as.back() = found - again.begin();
    saved.reset();
  }
  return make_handle(std::move(tape_));
}

Tensors Recorder::replay(const at::Tensor& handle, const Tensors& again, const Tensors& upstream,
                         const Tape::GradientTypes& types) {
  const std::shared_ptr<Tape> tape = Tape::of(handle);
  Tensors saved = tape->kept;
  for (std::size_t i = 0; i < saved.size(); ++i) {
    if (const auto position = tape->comes_again_as[i]) saved[i] = again.at(*position);
  }
  return tape->run(saved, upstream, types);
}

}  // namespace amaxis::nn
