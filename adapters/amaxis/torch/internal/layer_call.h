#pragma once

// Runs any amaxis layer as a module's forward.

#include "amaxis/core/error.h"
#include "amaxis/layers/linear.h"
#include "amaxis/torch/fp8_module.h"
#include "amaxis/torch/functions.h"
#include "amaxis/torch/internal/autograd.h"
#include "amaxis/torch/paged_storage.h"

namespace amaxis::nn {

/// That of x, those of the weights in their order, then those of a cache's k and v.
using GradientViews = std::span<const TensorView>;
using LayerBackward = std::function<void(Context&, const TensorView& dy, GradientViews)>;

/// Returns the backward pass, or nothing if it is not `recording`.
using LayerForward = std::function<LayerBackward(Layer&, Context&, bool recording,
                                                 const TensorView& x, const TensorView& y)>;

/// A module lists its parameters in the order of its layer's table, and may leave out the last.
template <typename Core>
typename Core::Weights weights_by_table(std::span<const TensorView> views) {
  typename Core::Weights weights;
  for (std::size_t row = 0; row < views.size(); ++row) {
    weights.*Core::kWeightTable[row].weight = views[row];
  }
  return weights;
}

template <typename Core>
typename Core::Gradients gradients_by_table(GradientViews views) {
  typename Core::Gradients gradients;
  gradients.input = views.front();
  const GradientViews of_weights = views.subspan(1, views.size() - 3);
  for (std::size_t row = 0; row < of_weights.size(); ++row) {
    gradients.*Core::kWeightTable[row].gradient = of_weights[row];
  }
  if constexpr (requires { gradients.cache; }) gradients.cache = {views.end()[-2], views.back()};
  return gradients;
}

/// What `LayerOwner::bind` does for a layer with a table. `options` follow its weights.
template <typename Core, typename... Options>
void bind_by_table(Context& ctx, const Recipe& recipe, const std::string& name,
                   std::span<const TensorView> views, std::shared_ptr<Layer>& bound,
                   const Options&... options) {
  const typename Core::Weights weights = weights_by_table<Core>(views);
  if (bound) return static_cast<Core&>(*bound).rebind(ctx, weights);
  bound = std::make_shared<Core>(ctx, recipe, name, weights, options...);
}

/// A `Linear` takes its two weights as plain arguments, and has no table.
template <>
inline amaxis::Linear::Gradients gradients_by_table<amaxis::Linear>(GradientViews views) {
  return {views[0], views[1], views[2]};
}

/// `structure` is what the layer takes before x, such as a plan. It is kept for the backward pass.
template <typename Core, typename... Structure>
LayerForward forward_of(const std::shared_ptr<Structure>&... structure) {
  if ((... || !structure)) throw Error("forward: plan: expected a plan, got a null pointer");
  return [=](Layer& any, Context& ctx, bool recording, const TensorView& x,
             const TensorView& y) -> LayerBackward {
    auto* layer = static_cast<Core*>(&any);
    if (!recording) {
      layer->evaluate(ctx, *structure..., x, y);
      return nullptr;
    }
    const auto saved =
        std::make_shared<typename Core::Saved>(layer->forward(ctx, *structure..., x, y));
    return [=](Context& later, const TensorView& dy, GradientViews gradients) {
      layer->backward(later, *structure..., *saved, dy, gradients_by_table<Core>(gradients));
    };
  };
}

struct LayerCall {
  LayerOwner& owner;
  bool training;  // if not, gradients still flow, but nothing is observed
  std::int64_t outputs;
  PagedStorage* storage = nullptr;
  const PagedPlan* plan = nullptr;  // with a storage
};

/// A layer that is not training leaves its scaling state alone.
void set_training(Layer& layer, bool training);

/// x as the layer takes it, and then the parameters.
Tensors inputs_of(const LayerOwner& owner, const at::Tensor& x);

at::Tensor run_layer(const LayerCall& call, const at::Tensor& x, const LayerForward& forward);

/// Views that keep the storage's tensors alive.
std::shared_ptr<const KeyValue> shared_views_of(const PagedStorage& storage);

/// The plan of `x` [batch, length, width] or [length, width]. `last` is reused if it fits.
SharedSequencePlan uniform_plan(const LayerOwner& owner, const at::Tensor& x,
                                SharedSequencePlan& last);

/// [outputs, inputs], drawn as torch::nn::Linear draws its weight.
at::Tensor initial_matrix(std::int64_t outputs, std::int64_t inputs);

/// Refuses a size that is not positive.
void check_sizes(const std::string& layer,
                 std::initializer_list<std::pair<const char*, std::int64_t>> sizes);

}  // namespace amaxis::nn
