#include "amaxis/torch/step_hooks.h"

#include <algorithm>
#include <unordered_set>

#include "amaxis/core/error.h"
#include "amaxis/torch/internal/layer_use.h"

namespace amaxis::nn {
namespace {

// The order of a gradient's elements does not matter here, so channels-last ones pass too.
TensorView flat_view_of(const at::Tensor& gradient) {
  if (gradient.layout() != at::kStrided)
    throw Error("step: a gradient is sparse; step the optimizer yourself, then call after_step");
  const bool is_dense = gradient.is_non_overlapping_and_dense();
  return view_of(is_dense ? gradient.as_strided({gradient.numel()}, {1}) : gradient);
}

std::vector<TensorView> flat_views_of(const std::vector<at::Tensor>& gradients) {
  std::vector<TensorView> views(gradients.size());
  std::ranges::transform(gradients, views.begin(), flat_view_of);
  return views;
}

}  // namespace

StepHooks::StepHooks(const std::shared_ptr<torch::nn::Module>& model,
                     const StepHooksOptions& options)
    : StepHooks(owners_in(model), at::kCPU, options) {}

StepHooks::StepHooks(const Owners& modules, at::Device device, const StepHooksOptions& options)
    : members_(std::make_shared<const Members>(members_of(modules))),
      device_(device),
      core_(context(), layers(), options) {
  for (const Member& member : *members_) {
    LayerUse::of(*member.owner)->hooks = members_;
  }
}

StepHooks::Owners StepHooks::owners_in(const std::shared_ptr<torch::nn::Module>& model) {
  if (!model) throw Error("StepHooks: model: expected a module, got a null pointer");
  Owners owners;
  for (const std::shared_ptr<torch::nn::Module>& module : model->modules()) {
    if (const auto owner = std::dynamic_pointer_cast<LayerOwner>(module)) owners.push_back(owner);
  }
  if (owners.empty())
    throw Error("StepHooks: model: it has no amaxis module; is register_module missing?");
  return owners;
}

StepHooks::Members StepHooks::members_of(const Owners& owners) {
  Members members;
  for (const std::shared_ptr<LayerOwner>& owner : owners) {
    if (!owner) throw Error("StepHooks: modules: expected modules, got a null pointer");
    members.push_back({owner, owner->layer()});
  }
  return members;
}

Context& StepHooks::context() const {
  return current_context(members_->empty() ? device_ : members_->front().owner->weights_device());
}

// Also brings them up to date with their parameters.
std::vector<Layer*> StepHooks::layers(bool after_step) const {
  std::vector<Layer*> all;
  all.reserve(members_->size());
  for (const auto& [owner, layer] : *members_) {
    if (owner->layer(after_step) != layer)
      throw Error("StepHooks: a module was reset or renamed; make new hooks");
    all.push_back(layer.get());
  }
  return all;
}

amaxis::StepHooks& StepHooks::core() {
  layers();
  return core_;
}

StepCheck::Values StepHooks::step(torch::optim::Optimizer& optimizer,
                                  const StepCheckOptions& options) {
  return step(std::vector{&optimizer}, options);
}

StepCheck::Values StepHooks::step(const std::vector<torch::optim::Optimizer*>& optimizers,
                                  const StepCheckOptions& options) {
  std::vector<at::Tensor> gradients;
  std::unordered_set<const void*> seen;  // torch lists a tied parameter once for each use
  for (const torch::optim::Optimizer* optimizer : optimizers) {
    if (optimizer == nullptr)
      throw Error("step: optimizers: expected optimizers, got a null pointer");
    for (const torch::optim::OptimizerParamGroup& group : optimizer->param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        const bool is_new = seen.insert(parameter.unsafeGetTensorImpl()).second;
        if (is_new && parameter.grad().defined()) gradients.push_back(parameter.grad());
      }
    }
  }
  const StepCheck::Values verdict = before_step(gradients, options);
  for (torch::optim::Optimizer* optimizer : optimizers) {
    if (!verdict.skip) optimizer->step();
  }
  after_step();
  return verdict;
}

StepCheck::Values StepHooks::before_step(const std::vector<at::Tensor>& gradients,
                                         const StepCheckOptions& options,
                                         const std::vector<at::Tensor>& counted_elsewhere) {
  std::vector<TensorView> uncounted = flat_views_of(counted_elsewhere);
  uncounted.insert(uncounted.end(), options.counted_elsewhere.begin(),
                   options.counted_elsewhere.end());
  StepCheckOptions in_place = options;
  in_place.apply = true;
  in_place.counted_elsewhere = uncounted;
  // Gradients may have been offloaded.
  Context& ctx = gradients.empty() ? context() : current_context(gradients.front().device());
  return core().before_step(ctx, flat_views_of(gradients), in_place).read(ctx);
}

void StepHooks::after_step() {
  layers(/*after_step=*/true);
  core_.after_step(context());
}

}  // namespace amaxis::nn
