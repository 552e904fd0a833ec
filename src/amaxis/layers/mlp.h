#pragma once

#include <memory>
#include <string>
#include <vector>

#include "amaxis/core/export.h"
#include "amaxis/layers/linear.h"
#include "amaxis/ops/rms_norm.h"
#include "amaxis/ops/swiglu.h"

namespace amaxis {

/// An optional RMSNorm, the projection "NAME.gate_up", a gate, and the projection "NAME.down", with
/// the same results to the bit as those four calls. The norm, the gate and its gradient write
/// straight into the projections' FP8 casts; see docs/fusion.md.
class AMAXIS_API Mlp final : public Layer {
 public:
  /// Borrowed, in any float types. The last three are optional.
  struct Weights {
    TensorView gate_up{};       ///< [2 hidden, in]: the rows of the gate, then of up
    TensorView down{};          ///< [out, hidden]
    TensorView norm{};          ///< [in]
    TensorView gate_up_bias{};  ///< [2 hidden]
    TensorView down_bias{};     ///< [out]
  };

  /// What `backward` needs from one `forward`. Move-only; its memory is the context's.
  class Saved {
   public:
    Saved() = default;

   private:
    friend class Mlp;
    Linear::Saved gate_up_;
    Linear::Saved down_;
    Tensor x_;          // only with a norm
    Tensor projected_;  // [tokens, 2 hidden]
    Shape x_shape_;
  };

  /// Those left out are not computed.
  struct Gradients {
    Output input{};
    Output gate_up{};
    Output down{};
    Output norm{};
    Output gate_up_bias{};
    Output down_bias{};
  };

  static constexpr WeightRow<Weights, Gradients> kWeightTable[] = {
      {"gate_up", &Weights::gate_up, &Gradients::gate_up},
      {"down", &Weights::down, &Gradients::down},
      {"norm", &Weights::norm, &Gradients::norm},
      {"gate_up_bias", &Weights::gate_up_bias, &Gradients::gate_up_bias},
      {"down_bias", &Weights::down_bias, &Gradients::down_bias},
  };

  /// What follows NAME in the names of the two projections.
  struct Suffixes {
    std::string gate_up;
    std::string down;
  };

  /// The gate is SwiGLU.
  Mlp(Context& ctx, const Recipe& recipe, const std::string& name, const Weights& weights,
      const RmsNormOptions& options = {});
  Mlp(Context& ctx, const Recipe& recipe, const std::string& name, const Weights& weights,
      GateFunction gate, const RmsNormOptions& options = {});
  Mlp(Context& ctx, const Recipe& recipe, const std::string& name, const Weights& weights,
      GateFunction gate, const RmsNormOptions& options, const Suffixes& suffixes);
  Mlp(Mlp&&) noexcept;
  Mlp& operator=(Mlp&&) noexcept;
  ~Mlp() override;

  /// `x` is [..., in] and `y` is [..., out], and the layer runs in x's type. `y` may be `x`, and
  /// the input's gradient may be `dy`.
  [[nodiscard]] Saved forward(Context& ctx, const TensorView& x, const Output& y);
  void evaluate(Context& ctx, const TensorView& x, const Output& y);
  void backward(Context& ctx, const Saved& saved, const TensorView& dy, const Gradients& gradients);

  /// As `Linear::rebind`.
  void rebind(Context& ctx, const Weights& weights);

  std::vector<Linear*> linears() override;

 private:
  struct Impl;
  Pimpl<Impl> impl_;
};

}  // namespace amaxis
