#pragma once

#include <torch/optim/optimizer.h>

#include "amaxis/optim_hooks/step_hooks.h"
#include "amaxis/torch/fp8_module.h"

namespace amaxis::nn {

/// What a libtorch loop calls in place of, or after, `optimizer.step()`.
class StepHooks {
 public:
  /// Finds the amaxis modules in `model`, which is on its device by now, and keeps them alive.
  explicit StepHooks(const std::shared_ptr<torch::nn::Module>& model,
                     const StepHooksOptions& options = {});
  template <typename Impl>
  explicit StepHooks(const torch::nn::ModuleHolder<Impl>& model,
                     const StepHooksOptions& options = {})
      : StepHooks(std::static_pointer_cast<torch::nn::Module>(model.ptr()), options) {}
  /// For modules that share no parent. There may be none, as in a model without FP8.
  StepHooks(const std::vector<std::shared_ptr<LayerOwner>>& modules, at::Device device,
            const StepHooksOptions& options);

  /// Clips the optimizer's gradients in place, steps it unless one is not finite, and calls
  /// `after_step`. It waits for the stream, to learn whether to step.
  StepCheck::Values step(torch::optim::Optimizer& optimizer, const StepCheckOptions& options = {});
  /// The same for a model with several optimizers: one norm, and one decision.
  StepCheck::Values step(const std::vector<torch::optim::Optimizer*>& optimizers,
                         const StepCheckOptions& options = {});

  /// For a loop that steps its optimizer itself, and does so unless `skip` is set. It clips the
  /// gradients in place and waits, as `step` does. Those `counted_elsewhere` are among them.
  StepCheck::Values before_step(const std::vector<at::Tensor>& gradients,
                                const StepCheckOptions& options = {},
                                const std::vector<at::Tensor>& counted_elsewhere = {});
  /// What follows that step. It does not wait.
  void after_step();

  /// For health figures, unmatched overrides, and scaling state as a file of its own.
  amaxis::StepHooks& core();
  Context& context() const;

 private:
  struct Member {
    std::shared_ptr<LayerOwner> owner;
    std::shared_ptr<Layer> layer;
  };
  using Members = std::vector<Member>;

  using Owners = std::vector<std::shared_ptr<LayerOwner>>;

  static Owners owners_in(const std::shared_ptr<torch::nn::Module>& model);
  static Members members_of(const Owners& owners);
  std::vector<Layer*> layers(bool after_step = false) const;

  std::shared_ptr<const Members> members_;
  at::Device device_;  // only without members
  amaxis::StepHooks core_;
};

}  // namespace amaxis::nn
