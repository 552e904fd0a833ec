#pragma once

// Runs any amaxis layer as a module's forward.

#include "amaxis/core/error.h"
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

/// `structure` is what the layer takes before x, such as a plan. It is kept for the backward pass.
template <typename Core, typename... Structure>
LayerForward forward_of(typename Core::Gradients (*gradients_of)(GradientViews),
                        const std::shared_ptr<Structure>&... structure) {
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
      layer->backward(later, *structure..., *saved, dy, gradients_of(gradients));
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
