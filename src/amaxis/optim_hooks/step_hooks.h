#pragma once

#include <filesystem>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "amaxis/layers/layer.h"
#include "amaxis/optim_hooks/saved_state.h"
#include "amaxis/optim_hooks/step_check.h"

namespace amaxis {

/// What a loop calls around its optimizer step, whichever optimizer that is.
class StepHooks {
 public:
  /// The layers are borrowed: they must outlive the hooks and stay at their addresses. Their names
  /// must differ.
  StepHooks(Context& ctx, const std::vector<Layer*>& layers);
  StepHooks(StepHooks&&) noexcept;
  StepHooks& operator=(StepHooks&&) noexcept;
  ~StepHooks();

  /// Finds the gradient norm, the clip factor and whether to skip the step, all on the device.
  StepCheck before_step(Context& ctx, std::span<const TensorView> gradients,
                        const StepCheckOptions& options = {});
  StepCheck before_step(Context& ctx, std::initializer_list<TensorView> gradients,
                        const StepCheckOptions& options = {});

  /// Advances all layers' scaling state in one launch, then recasts their weights. Call it once per
  /// step, skipped steps too.
  void after_step(Context& ctx);

  /// The recipes' override patterns that match none of the layers, usually by a typing mistake.
  std::vector<std::string> unmatched_overrides() const;

  /// Saves the scaling state as a file of its own, or adds it to a loop's checkpoint.
  void save(Context& ctx, const std::filesystem::path& path) const;
  void save(Context& ctx, TensorFile& file) const;

  /// All or nothing. Several files serve a model that was saved in stages.
  LoadReport load(Context& ctx, const std::filesystem::path& path, const LoadOptions& options = {});
  LoadReport load(Context& ctx, const TensorFile& file, const LoadOptions& options = {});
  LoadReport load(Context& ctx, std::span<const TensorFile> files, const LoadOptions& options = {});

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace amaxis
