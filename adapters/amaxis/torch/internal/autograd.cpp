#include "amaxis/torch/internal/autograd.h"

#include <ATen/TensorUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mul.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/custom_function.h>

#include "amaxis/core/error.h"
#include "amaxis/torch/internal/handles.h"
#include "amaxis/torch/internal/tape.h"

namespace amaxis::nn {
namespace {

using torch::autograd::AutogradContext;

// A tracer would record the results' allocation, and nothing that fills them.
void refuse_tracing() {
  using c10::impl::TorchDispatchModeKey;
  if (Recorder::current() != nullptr) return;
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer) ||
      c10::impl::TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::PROXY)) {
    throw Error("jit.trace and make_fx cannot follow amaxis's kernels; torch.compile can");
  }
}

struct Request {
  const Tensors* inputs;
  const std::function<ForwardResult(Context&)>* forward;
};

struct AmaxisFunction : torch::autograd::Function<AmaxisFunction> {
  static Tensors forward(AutogradContext* node, at::TensorList /*defined_inputs*/,
                         Request request) {
    const Tensors& inputs = *request.inputs;
    ForwardResult result = (*request.forward)(current_context(inputs.front().device()));
    result.saved.push_back(make_handle(std::make_shared<Tape>(inputs, std::move(result.backward))));
    node->save_for_backward(std::move(result.saved));
    return std::move(result.outputs);
  }

  static Tensors backward(AutogradContext* node, const Tensors& upstream) {
    if (at::GradMode::is_enabled()) {
      throw Error("backward: create_graph is not supported: amaxis has no second derivatives");
    }
    Tensors saved = node->get_saved_variables();
    const std::shared_ptr<Tape> tape = Tape::of(saved.back());
    saved.pop_back();
    Tape::GradientTypes types;
    std::size_t edge = 0;  // the node has one for each input that is defined
    for (const std::optional<Tape::Input>& input : tape->inputs) {
      types.emplace_back();
      if (input && node->needs_input_grad(edge++))
        types.back() = input->options.dtype().toScalarType();
    }
    Tensors gradients = tape->run(saved, upstream, types);

    Tensors by_argument;
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      if (tape->inputs[i]) by_argument.push_back(std::move(gradients[i]));
    }
    by_argument.emplace_back();  // for the request
    return by_argument;
  }
};

}  // namespace

bool in_grad_mode() {
  const Recorder* const recorder = Recorder::current();
  return recorder != nullptr ? recorder->grad_mode() : at::GradMode::is_enabled();
}

bool needs_gradient(const Tensors& inputs, std::size_t position) {
  if (const Recorder* const recorder = Recorder::current()) return recorder->wants(position);
  const at::Tensor& input = inputs[position];
  return at::GradMode::is_enabled() && input.defined() && input.requires_grad();
}

bool needs_gradients(const Tensors& inputs) {
  for (std::size_t position = 0; position < inputs.size(); ++position) {
    if (needs_gradient(inputs, position)) return true;
  }
  return false;
}

Tensors differentiable(const Tensors& inputs,
                       const std::function<ForwardResult(Context&)>& forward) {
  refuse_tracing();
  if (!needs_gradients(inputs)) return forward(current_context(inputs.front().device())).outputs;
  if (Recorder* const recorder = Recorder::current()) {
    ForwardResult result = forward(current_context(inputs.front().device()));
    recorder->take(inputs, result);
    return std::move(result.outputs);
  }
  Tensors defined = inputs;
  std::erase_if(defined, [](const at::Tensor& input) { return !input.defined(); });
  return AmaxisFunction::apply(at::TensorList(defined), Request{&inputs, &forward});
}

Tensors early_gradients(const Tensors& inputs) {
  Tensors gradients(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (needs_gradient(inputs, i)) gradients[i] = at::empty(inputs[i].sizes(), inputs[i].options());
  }
  return gradients;
}

void scale_saved_gradients(const BackwardCall& call) {
  for (std::size_t i = 0; i < call.gradients.size(); ++i) {
    at::Tensor& gradient = call.gradients[i];
    if (gradient.defined()) at::mul_out(gradient, call.saved[i], call.upstream[0]);
  }
}

at::Tensor autocast(const at::Tensor& tensor) {
  const at::DeviceType device = tensor.device().type();
  if (!at::autocast::is_autocast_enabled(device)) return tensor;
  return tensor.to(at::autocast::get_autocast_dtype(device));
}

at::Tensor with_contiguous_last_axis(const at::Tensor& tensor) {
  if (!tensor.defined()) throw Error("expected a tensor, got an undefined one");
  if (tensor.layout() != at::kStrided)
    throw Error("expected a dense tensor, got a sparse or nested one");
  if (tensor.dim() == 0) throw Error("expected a tensor with axes, got a scalar");
  return tensor.stride(-1) == 1 ? tensor : tensor.contiguous();
}

at::Tensor with_even_rows(const at::Tensor& tensor) {
  at::Tensor candidate = with_contiguous_last_axis(tensor);
  if (candidate.is_contiguous()) return candidate;
  const std::int64_t rows[] = {candidate.numel() / candidate.size(-1), candidate.size(-1)};
  const auto strides = at::detail::computeStride(candidate.sizes(), candidate.strides(), rows);
  return strides && strides->front() >= rows[1] ? candidate : candidate.contiguous();
}

}  // namespace amaxis::nn
