#include "amaxis/torch/gated_delta.h"

#include <cmath>

#include "amaxis/torch/internal/layer_call.h"

namespace amaxis::nn {
namespace {

// The inverse softplus of steps from 0.001 to 0.1, so that heads start with memories of many
// lengths.
at::Tensor initial_dt_bias(std::int64_t size) {
  return at::empty({size}).uniform_(std::log(1e-3), std::log(1e-1)).exp().expm1().log();
}

}  // namespace

GatedDeltaImpl::GatedDeltaImpl(Recipe recipe, std::string name, const DeltaShape& shape,
                               const amaxis::GatedDelta::Options& options)
    : Fp8Module(std::move(recipe), std::move(name)), shape_(shape), options_(options) {
  if (shape_.gate_rank == 0) shape_.gate_rank = shape.value_size;
  if (options_.key_heads == 0) options_.key_heads = shape.heads;
  check_sizes(layer_name_, {{"width", shape.width},
                            {"heads", shape.heads},
                            {"key_size", shape.key_size},
                            {"value_size", shape.value_size},
                            {"conv_width", shape.conv_width},
                            {"gate_rank", shape_.gate_rank},
                            {"key_heads", options_.key_heads}});
  register_weights();
}

void GatedDeltaImpl::register_weights() {
  const auto& [width, heads, key_size, value_size, conv_width, rank] = shape_;
  const bool kda = options_.variant == amaxis::GatedDelta::Variant::kda;
  const std::int64_t values = heads * value_size;
  const std::int64_t channels = 2 * options_.key_heads * key_size + values;
  qkv = register_parameter("qkv", initial_matrix(channels, width));
  gates =
      register_parameter("gates", initial_matrix((kda ? 2 * rank : values + heads) + heads, width));
  conv = register_parameter("conv", initial_matrix(channels, conv_width));
  a_log = register_parameter("a_log", at::empty({heads}).uniform_(1, 16).log());
  dt_bias = register_parameter("dt_bias", initial_dt_bias(kda ? heads * key_size : heads));
  norm = register_parameter("norm", at::ones({value_size}));
  out = register_parameter("out", initial_matrix(width, values));
  if (!kda) return;
  z_up = register_parameter("z_up", initial_matrix(values, rank));
  decay_up = register_parameter("decay_up", initial_matrix(heads * key_size, rank));
}

void GatedDeltaImpl::bind(Context& ctx, std::span<const TensorView> views,
                          std::shared_ptr<Layer>& bound) const {
  bind_by_table<amaxis::GatedDelta>(ctx, recipe_, layer_name_, views, bound, options_);
}

at::Tensor GatedDeltaImpl::forward(const at::Tensor& x) {
  return forward_packed(uniform_plan(*this, x, last_plan_), x);
}

at::Tensor GatedDeltaImpl::forward_packed(const SharedSequencePlan& plan, const at::Tensor& x) {
  return run_layer({*this, is_training(), shape_.width}, x, forward_of<amaxis::GatedDelta>(plan));
}

DeltaState GatedDeltaImpl::make_state(std::int64_t sequences, at::ScalarType type) const {
  return {at::zeros({sequences, shape_.conv_width - 1, qkv.size(0)}, qkv.options().dtype(type)),
          at::zeros({sequences, shape_.heads, shape_.key_size, shape_.value_size},
                    qkv.options().dtype(at::kFloat))};
}

at::Tensor GatedDeltaImpl::decode(const DeltaState& state, const at::Tensor& x) {
  const SharedSequencePlan plan = uniform_plan(*this, x, last_plan_);
  return run_layer(
      {*this, is_training(), shape_.width}, x,
      [&](Layer& core, Context& ctx, bool recording, const TensorView& input,
          const TensorView& y) -> LayerBackward {
        if (recording)
          throw Error("layer '" + layer_name_ + "': decode has no gradients; use a NoGradGuard");
        static_cast<amaxis::GatedDelta&>(core).evaluate(
            ctx, *plan, {view_of(state.conv), view_of(state.delta)}, input, y);
        return nullptr;
      });
}

}  // namespace amaxis::nn
