#include "amaxis/torch/step_hooks.h"

#include "amaxis/core/error.h"

namespace amaxis::nn {
namespace {

std::vector<std::shared_ptr<LayerOwner>> owners_in(
    const std::shared_ptr<torch::nn::Module>& model) {
  if (!model) throw Error("StepHooks: model: expected a module, got a null pointer");
  std::vector<std::shared_ptr<LayerOwner>> owners;
  for (const std::shared_ptr<torch::nn::Module>& module : model->modules()) {
    if (auto owner = std::dynamic_pointer_cast<LayerOwner>(module))
      owners.push_back(std::move(owner));
  }
  if (owners.empty())
    throw Error("StepHooks: model: it has no amaxis module; is register_module missing?");
  return owners;
}

// The order of a gradient's elements does not matter here, so channels-last ones pass too.
TensorView flat_view_of(const at::Tensor& gradient) {
  const bool is_dense =
      gradient.layout() == at::kStrided && gradient.is_non_overlapping_and_dense();
  return view_of(is_dense ? gradient.as_strided({gradient.numel()}, {1}) : gradient);
}

}  // namespace

StepHooks::StepHooks(const std::shared_ptr<torch::nn::Module>& model,
                     const StepHooksOptions& options)
    : owners_(owners_in(model)), core_(context(), layers(), options) {}

Context& StepHooks::context() const {
  return current_context(owners_.front()->weights().front().device());
}

std::vector<Layer*> StepHooks::layers() const {
  std::vector<Layer*> all;
  for (const std::shared_ptr<LayerOwner>& owner : owners_) {
    all.push_back(owner->layer().get());
  }
  return all;
}

amaxis::StepHooks& StepHooks::core() {
  layers();  // brings them up to date with their parameters
  return core_;
}

StepCheck::Values StepHooks::step(torch::optim::Optimizer& optimizer,
                                  const StepCheckOptions& options) {
  std::vector<TensorView> gradients;
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (parameter.grad().defined()) gradients.push_back(flat_view_of(parameter.grad()));
    }
  }
  StepCheckOptions in_place = options;
  in_place.apply = true;
  const StepCheck::Values verdict =
      core_.before_step(context(), gradients, in_place).read(context());
  if (!verdict.skip) optimizer.step();
  after_step();
  return verdict;
}

void StepHooks::after_step() {
  core().after_step(context());
}

}  // namespace amaxis::nn
