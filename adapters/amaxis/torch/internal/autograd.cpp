#include "amaxis/torch/internal/autograd.h"

#include <ATen/TensorUtils.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>

#include "amaxis/core/error.h"

namespace amaxis::nn {
namespace {

using torch::autograd::AutogradContext;

// What a node keeps besides its saved tensors.
struct Tape : torch::CustomClassHolder {
  struct Input {
    std::size_t position;  // among all inputs, the undefined ones too
    std::vector<std::int64_t> sizes;
    at::TensorOptions options;
  };

  std::vector<Input> inputs;
  std::size_t positions = 0;
  std::function<void(const BackwardCall&)> backward;
};

struct Request {
  const Tensors* inputs;
  const std::function<ForwardResult(Context&)>* forward;
};

struct AmaxisFunction : torch::autograd::Function<AmaxisFunction> {
  static Tensors forward(AutogradContext* node, at::TensorList /*defined_inputs*/,
                         Request request) {
    const Tensors& inputs = *request.inputs;
    ForwardResult result = (*request.forward)(current_context(inputs.front().device()));
    auto tape = c10::make_intrusive<Tape>();
    for (const at::Tensor& input : inputs) {
      if (input.defined())
        tape->inputs.push_back({tape->positions, input.sizes().vec(), input.options()});
      ++tape->positions;
    }
    tape->backward = std::move(result.backward);
    node->saved_data["tape"] = c10::IValue::make_capsule(std::move(tape));
    node->save_for_backward(std::move(result.saved));
    return std::move(result.outputs);
  }

  static Tensors backward(AutogradContext* node, const Tensors& upstream) {
    if (at::GradMode::is_enabled()) {
      throw Error("backward: create_graph is not supported: amaxis has no second derivatives");
    }
    const Tensors saved = node->get_saved_variables();
    Tape& tape = static_cast<Tape&>(*node->saved_data["tape"].toCapsule());
    Tensors gradients(tape.positions);
    for (std::size_t edge = 0; edge < tape.inputs.size(); ++edge) {
      const Tape::Input& input = tape.inputs[edge];
      if (node->needs_input_grad(edge))
        gradients[input.position] = at::empty(input.sizes, input.options);
    }
    tape.backward(
        {current_context(tape.inputs.front().options.device()), saved, upstream, gradients});
    // As torch frees saved tensors now, and not when the loss is destroyed.
    if (!torch::autograd::get_current_graph_task_keep_graph()) tape.backward = nullptr;

    Tensors by_argument;
    for (const Tape::Input& input : tape.inputs) {
      by_argument.push_back(std::move(gradients[input.position]));
    }
    by_argument.emplace_back();  // for the request
    return by_argument;
  }
};

}  // namespace

bool needs_gradients(const Tensors& inputs) {
  const auto is_wanted = [](const at::Tensor& input) {
    return input.defined() && input.requires_grad();
  };
  return at::GradMode::is_enabled() && std::ranges::any_of(inputs, is_wanted);
}

Tensors differentiable(const Tensors& inputs,
                       const std::function<ForwardResult(Context&)>& forward) {
  if (!needs_gradients(inputs)) return forward(current_context(inputs.front().device())).outputs;
  Tensors defined = inputs;
  std::erase_if(defined, [](const at::Tensor& input) { return !input.defined(); });
  return AmaxisFunction::apply(at::TensorList(defined), Request{&inputs, &forward});
}

at::Tensor autocast(const at::Tensor& tensor) {
  const at::DeviceType device = tensor.device().type();
  if (!at::autocast::is_autocast_enabled(device)) return tensor;
  return tensor.to(at::autocast::get_autocast_dtype(device));
}

at::Tensor with_contiguous_last_axis(const at::Tensor& tensor) {
  if (!tensor.defined()) throw Error("expected a tensor, got an undefined one");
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
