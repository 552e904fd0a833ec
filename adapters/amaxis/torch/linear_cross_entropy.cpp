#include "amaxis/torch/linear_cross_entropy.h"

#include <ATen/ATen.h>

#include "amaxis/torch/internal/layer_call.h"
#include "amaxis/torch/internal/layer_use.h"

namespace amaxis::nn {

LinearCrossEntropyImpl::LinearCrossEntropyImpl(Recipe recipe, std::string name,
                                               const HeadShape& shape,
                                               const LinearCrossEntropyOptions& options)
    : Fp8Module(std::move(recipe), std::move(name)), shape_(shape), options_(options) {
  check_sizes(layer_name_, {{"width", shape.width}, {"vocabulary", shape.vocabulary}});
  register_weights();
}

void LinearCrossEntropyImpl::register_weights() {
  weight = register_parameter("weight", initial_matrix(shape_.vocabulary, shape_.width));
  if (shape_.bias) bias = register_parameter("bias", at::zeros({shape_.vocabulary}));
  if (shape_.norm) norm = register_parameter("norm", at::ones({shape_.width}));
}

void LinearCrossEntropyImpl::bind(Context& ctx, std::span<const TensorView> views,
                                  std::shared_ptr<Layer>& bound) const {
  bind_by_table<amaxis::LinearCrossEntropy>(ctx, recipe_, layer_name_, views, bound, options_);
}

at::Tensor LinearCrossEntropyImpl::forward(const at::Tensor& x, const at::Tensor& targets,
                                           const CrossEntropyOptions& options) {
  const std::shared_ptr<LayerUse> use = LayerUse::of(*this);
  const std::scoped_lock lock(use->mutex);
  const auto head = std::static_pointer_cast<amaxis::LinearCrossEntropy>(layer());
  const Tensors inputs = inputs_of(*this, x);
  const at::Tensor dense_targets = targets.defined() ? targets.contiguous() : targets;
  const Tensors gradients = early_gradients(inputs);
  // As in `run_layer`, a frozen module's scales still follow its inputs.
  const bool trains = needs_gradients(inputs) || (is_training() && in_grad_mode());

  return differentiable(inputs, [&](Context& ctx) -> ForwardResult {
    const at::Tensor loss = at::empty({}, x.options().dtype(at::kFloat));
    const amaxis::LinearCrossEntropy::Outputs outputs{.loss = view_of(loss.view({1}))};
    set_training(*head, is_training());
    if (!trains) {
      head->evaluate(ctx, view_of(inputs[0]), view_of(dense_targets), outputs, options);
      return {{loss}};
    }
    head->forward_backward(ctx, view_of(inputs[0]), view_of(dense_targets), outputs,
                           {view_of(gradients[0]), view_of(gradients[1]), view_of(gradients[2]),
                            view_of(gradients[3])},
                           options);
    return {{loss}, gradients, [use](const BackwardCall& call) {
              const std::scoped_lock backward_lock(use->mutex);
              use->has_trained = true;
              scale_saved_gradients(call);
            }};
  })[0];
}

at::Tensor LinearCrossEntropyImpl::logits(const at::Tensor& x) {
  const at::NoGradGuard no_grad;
  return run_layer({*this, /*training=*/false, shape_.vocabulary}, x,
                   [](Layer& head, Context& ctx, bool /*recording*/, const TensorView& input,
                      const TensorView& output) -> LayerBackward {
                     static_cast<amaxis::LinearCrossEntropy&>(head).evaluate_logits(ctx, input,
                                                                                    output);
                     return nullptr;
                   });
}

}  // namespace amaxis::nn
