#include "amaxis/torch/moe.h"

#include <ATen/ATen.h>

#include <cmath>

#include "amaxis/core/copy.h"
#include "amaxis/torch/internal/layer_call.h"
#include "amaxis/torch/internal/layer_use.h"

namespace amaxis::nn {
namespace {

// This rank's share of [experts, outputs, inputs]. Every rank draws all experts, so that ranks with
// one seed get equal routers and different experts.
at::Tensor initial_experts(const GroupedShape& shape, const RankGroup& ranks = {}) {
  const std::int64_t held = shape.experts / ranks.size();
  at::Tensor weight = at::empty({held, shape.outputs, shape.inputs});
  for (std::int64_t expert = 0; expert < shape.experts; ++expert) {
    const at::Tensor drawn = initial_matrix(shape.outputs, shape.inputs);
    if (expert / held == ranks.rank()) weight[expert % held].copy_(drawn);
  }
  return weight;
}

at::Tensor copy_of_floats(const TensorView& values, at::Device device) {
  at::Tensor result = at::empty({values.elements()}, at::TensorOptions(device).dtype(at::kFloat));
  amaxis::copy(current_context(device), values, view_of(result));
  return result;
}

}  // namespace

MoeImpl::MoeImpl(Recipe recipe, std::string name, const MoeShape& shape, MoeOptions options)
    : Fp8Module(std::move(recipe), std::move(name)), shape_(shape), options_(std::move(options)) {
  check_sizes(layer_name_,
              {{"width", shape.width}, {"experts", shape.experts}, {"hidden", shape.hidden}});
  if (shape.shared_hidden != 0) check_sizes(layer_name_, {{"shared_hidden", shape.shared_hidden}});
  if (const int ranks = options_.expert_group.size(); shape.experts % ranks != 0) {
    throw Error(c10::str("layer '", layer_name_, "': experts: expected a multiple of ", ranks,
                         ", the ranks of expert_group, got ", shape.experts));
  }
  register_weights();
}

void MoeImpl::register_weights() {
  const auto& [width, experts, hidden, shared_hidden, has_norm] = shape_;
  const RankGroup& ranks = options_.expert_group;
  router = register_parameter("router", initial_matrix(experts, width));
  gate_up = register_parameter("gate_up", initial_experts({experts, width, 2 * hidden}, ranks));
  down = register_parameter("down", initial_experts({experts, hidden, width}, ranks));
  if (has_norm) norm = register_parameter("norm", at::ones({width}));
  if (shared_hidden == 0) return;
  shared_gate_up = register_parameter("shared_gate_up", initial_matrix(2 * shared_hidden, width));
  shared_down = register_parameter("shared_down", initial_matrix(width, shared_hidden));
}

void MoeImpl::bind(Context& ctx, std::span<const TensorView> views,
                   std::shared_ptr<Layer>& bound) const {
  bind_by_table<amaxis::Moe>(ctx, recipe_, layer_name_, views, bound, options_);
}

at::Tensor MoeImpl::forward(const at::Tensor& x) {
  const auto pass = [&](Layer& core, Context& ctx, bool recording, const TensorView& input,
                        const TensorView& y) -> LayerBackward {
    auto* const moe = static_cast<amaxis::Moe*>(&core);
    if (!recording) {
      moe->evaluate(ctx, input, y);
      return nullptr;
    }
    const auto saved = std::make_shared<amaxis::Moe::Saved>(moe->forward(ctx, input, y));
    if (is_training() && saved->balance_loss())
      balance_loss_ = copy_of_floats(saved->balance_loss(), x.device()).squeeze();
    const MoeBackwardOptions options{.loss_scale = is_training() ? loss_scale_ : 0.0f};
    return [moe, saved, options](Context& later, const TensorView& dy, GradientViews gradients) {
      moe->backward(later, *saved, dy, gradients_by_table<amaxis::Moe>(gradients), options);
    };
  };
  return run_layer({*this, is_training(), shape_.width}, x, pass);
}

at::Tensor MoeImpl::balance_loss() const {
  const std::scoped_lock lock(LayerUse::of(*this)->mutex);
  if (balance_loss_.defined()) return balance_loss_;
  return at::zeros({}, at::TensorOptions(weights_device()).dtype(at::kFloat));
}

void MoeImpl::set_loss_scale(float scale) {
  if (!std::isfinite(scale) || scale < 0) {
    throw Error(c10::str("layer '", layer_name_,
                         "': set_loss_scale: scale: expected a finite value of 0 or more, got ",
                         scale));
  }
  const std::scoped_lock lock(LayerUse::of(*this)->mutex);
  loss_scale_ = scale;
}

at::Tensor MoeImpl::choice_bias() {
  const std::scoped_lock lock(LayerUse::of(*this)->mutex);
  return copy_of_floats(static_cast<amaxis::Moe&>(*layer()).choice_bias(), weights_device());
}

void MoeImpl::set_choice_bias(const at::Tensor& bias) {
  const auto refuse = [&](const std::string& got) {
    throw Error(c10::str("layer '", layer_name_, "': set_choice_bias: bias: expected [",
                         shape_.experts, "] finite floats, got ", got));
  };
  if (!bias.defined()) refuse("an undefined tensor");
  if (!bias.is_floating_point() || bias.dim() != 1 || bias.size(0) != shape_.experts)
    refuse(c10::str(bias.scalar_type(), " ", bias.sizes()));
  const at::Tensor values = bias.detach().to(weights_device(), at::kFloat).contiguous();
  if (!values.isfinite().all().item<bool>()) refuse("a NaN or an infinity");

  const std::scoped_lock lock(LayerUse::of(*this)->mutex);
  const TensorView own = static_cast<amaxis::Moe&>(*layer()).choice_bias();
  amaxis::copy(current_context(weights_device()), view_of(values), own);
}

void MoeImpl::rename(std::string name) {
  const at::Tensor bias = choice_bias();
  LayerOwner::rename(std::move(name));
  set_choice_bias(bias);
}

GroupedLinearImpl::GroupedLinearImpl(Recipe recipe, std::string name, const GroupedShape& shape)
    : Fp8Module(std::move(recipe), std::move(name)), shape_(shape) {
  check_sizes(layer_name_,
              {{"experts", shape.experts}, {"inputs", shape.inputs}, {"outputs", shape.outputs}});
  register_weights();
}

void GroupedLinearImpl::register_weights() {
  weight = register_parameter("weight", initial_experts(shape_));
}

void GroupedLinearImpl::bind(Context& ctx, std::span<const TensorView> views,
                             std::shared_ptr<Layer>& bound) const {
  if (bound) return static_cast<amaxis::GroupedLinear&>(*bound).rebind(ctx, views[0]);
  bound = std::make_shared<amaxis::GroupedLinear>(ctx, recipe_, layer_name_, views[0]);
}

at::Tensor GroupedLinearImpl::forward(const at::Tensor& x, const at::Tensor& offsets) {
  const auto pass = [&](Layer& core, Context& ctx, bool recording, const TensorView& input,
                        const TensorView& y) -> LayerBackward {
    auto* const grouped = static_cast<amaxis::GroupedLinear*>(&core);
    if (!recording) {
      grouped->evaluate(ctx, input, view_of(offsets), y);
      return nullptr;
    }
    const auto saved = std::make_shared<amaxis::GroupedLinear::Saved>(
        grouped->forward(ctx, input, view_of(offsets), y));
    return [grouped, saved](Context& later, const TensorView& dy, GradientViews gradients) {
      grouped->backward(later, *saved, dy, {gradients[0], gradients[1]});
    };
  };
  return run_layer({*this, is_training(), shape_.outputs}, x, pass);
}

}  // namespace amaxis::nn
