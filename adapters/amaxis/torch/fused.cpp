#include "amaxis/torch/fused.h"

#include "amaxis/torch/internal/layer_call.h"

namespace amaxis::nn {

NormLinearImpl::NormLinearImpl(Recipe recipe, std::string name, const NormLinearShape& shape,
                               const RmsNormOptions& options)
    : Fp8Module(std::move(recipe), std::move(name)), shape_(shape), options_(options) {
  check_sizes(layer_name_, {{"inputs", shape.inputs}, {"outputs", shape.outputs}});
  register_weights();
}

void NormLinearImpl::register_weights() {
  norm = register_parameter("norm", at::ones({shape_.inputs}));
  weight = register_parameter("weight", initial_matrix(shape_.outputs, shape_.inputs));
  if (shape_.bias) bias = register_parameter("bias", at::zeros({shape_.outputs}));
}

void NormLinearImpl::bind(Context& ctx, std::span<const TensorView> views,
                          std::shared_ptr<Layer>& bound) const {
  bind_by_table<amaxis::NormLinear>(ctx, recipe_, layer_name_, views, bound, options_);
}

at::Tensor NormLinearImpl::forward(const at::Tensor& x) {
  return run_layer({*this, is_training(), shape_.outputs}, x, forward_of<amaxis::NormLinear>());
}

MlpImpl::MlpImpl(Recipe recipe, std::string name, const MlpShape& shape, GateFunction gate,
                 const RmsNormOptions& options)
    : Fp8Module(std::move(recipe), std::move(name)), shape_(shape), gate_(gate), options_(options) {
  check_sizes(layer_name_, {{"width", shape.width}, {"hidden", shape.hidden}});
  register_weights();
}

void MlpImpl::register_weights() {
  const auto& [width, hidden, has_norm, has_bias] = shape_;
  gate_up = register_parameter("gate_up", initial_matrix(2 * hidden, width));
  down = register_parameter("down", initial_matrix(width, hidden));
  if (has_norm) norm = register_parameter("norm", at::ones({width}));
  if (!has_bias) return;
  gate_up_bias = register_parameter("gate_up_bias", at::zeros({2 * hidden}));
  down_bias = register_parameter("down_bias", at::zeros({width}));
}

void MlpImpl::bind(Context& ctx, std::span<const TensorView> views,
                   std::shared_ptr<Layer>& bound) const {
  bind_by_table<amaxis::Mlp>(ctx, recipe_, layer_name_, views, bound, gate_, options_);
}

at::Tensor MlpImpl::forward(const at::Tensor& x) {
  return run_layer({*this, is_training(), shape_.width}, x, forward_of<amaxis::Mlp>());
}

}  // namespace amaxis::nn
