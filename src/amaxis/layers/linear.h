#pragma once

#include <functional>
#include <memory>
#include <string>

#include "amaxis/core/export.h"
#include "amaxis/core/pimpl.h"
#include "amaxis/core/tensor.h"
#include "amaxis/fp8/quantized_tensor.h"
#include "amaxis/fp8/scaling_state.h"
#include "amaxis/layers/layer.h"
#include "amaxis/recipe/recipe.h"

namespace amaxis {

/// `y = x Wᵀ + b`, with all three products on FP8 operands. It borrows the master weights, and owns
/// its scaling state and a copy of W that is cast once per optimizer step.
class AMAXIS_API Linear final : public Layer {
 public:
  /// What `backward` needs from one `forward`. Move-only; its memory is the context's.
  class Saved {
   public:
    Saved() = default;

   private:
    friend class Linear;
    friend struct LinearAccess;

    QuantizedTensor x_;
    Tensor plain_x_;  // in its place under `scaling: none`
    Shape x_shape_;
    PassStamp stamp_;
  };

  /// In any float types. Those left out are not computed.
  struct Gradients {
    Output input{};   ///< shaped as x
    Output weight{};  ///< [out, in]
    Output bias{};    ///< [out]
  };

  /// `weight` is [out, in] and `bias` is [out], in any float types. `name` picks the recipe's
  /// overrides, and identifies the layer in errors and saved state.
  Linear(Context& ctx, const Recipe& recipe, std::string name, const TensorView& weight,
         const TensorView& bias = {});
  Linear(Linear&&) noexcept;
  Linear& operator=(Linear&&) noexcept;
  ~Linear() override;

  /// `x` is [..., in] and `y` is [..., out], in any float types. Any number of calls may be in
  /// flight within a step, and repeating one gives the same bytes and the same state.
  [[nodiscard]] Saved forward(Context& ctx, const TensorView& x, const Output& y);

  /// `forward` that saves and observes nothing.
  void evaluate(Context& ctx, const TensorView& x, const Output& y);

  /// `dy` is shaped as y. Must come before the step's `after_step`.
  void backward(Context& ctx, const Saved& saved, const TensorView& dy, const Gradients& gradients);

  /// Whether `backward` would take `saved`: it is this layer's, and the weight is still the same.
  bool accepts(const Saved& saved) const;

  /// While frozen, `forward` and `backward` observe nothing, as `evaluate` does.
  void freeze_scaling(bool frozen);

  /// The master weights were changed outside an optimizer step: recast them at the next use.
  void weights_changed();

  /// Other weights were swapped in: also forget the weight role's history and scale.
  void weights_replaced(Context& ctx);

  /// The same weights now live elsewhere, perhaps in another float type. Keeps the scaling state,
  /// and moves it if `ctx` is on another device. `weight` may also be all ranks' `cast_shard`
  /// codes.
  void rebind(Context& ctx, const TensorView& weight, const TensorView& bias = {});

  /// Recasts the master weights now, as `StepHooks::after_step` does for all its layers.
  void refresh_weight(Context& ctx);

  /// For ranks that gather the weight in FP8, under `current` or `delayed` scaling. Writes the
  /// `codes` that `rows` [any, in] have in the whole weight, whose largest magnitude is `amax`,
  /// FP32 [1]. See docs/ranks.md.
  void cast_shard(Context& ctx, const TensorView& rows, const TensorView& amax,
                  const TensorView& codes);
  /// Whether that was called since the weight last changed, so that gathered codes can be used.
  bool has_cast_shard() const;

  const std::string& name() const;
  const TensorView& weight() const;
  const TensorView& bias() const;
  /// The whole recipe that the layer was made from. Its own settings are `scaling().recipe()`.
  const Recipe& recipe() const;
  /// After writing to the state, call `weights_changed`.
  ScalingState& scaling();
  const ScalingState& scaling() const;

  std::vector<Linear*> linears() override { return {this}; }

 private:
  friend struct LinearAccess;
  struct Impl;
  Pimpl<Impl> impl_;
};

}  // namespace amaxis
