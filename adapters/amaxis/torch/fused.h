#pragma once

// The layers whose norms and gates write straight into FP8 casts. See docs/fusion.md.

#include <torch/nn/pimpl.h>

#include "amaxis/layers/mlp.h"
#include "amaxis/layers/norm_linear.h"
#include "amaxis/torch/fp8_module.h"

namespace amaxis::nn {

struct NormLinearShape {
  std::int64_t inputs = 0;
  std::int64_t outputs = 0;
  bool bias = false;
};

/// amaxis::NormLinear, with its weights as parameters.
class NormLinearImpl final : public Fp8Module<NormLinearImpl> {
 public:
  NormLinearImpl(Recipe recipe, std::string name, const NormLinearShape& shape,
                 const RmsNormOptions& options = {});

  /// From [..., inputs] to [..., outputs].
  at::Tensor forward(const at::Tensor& x);

  std::vector<at::Tensor> weights() const override { return {norm, weight, bias}; }

  at::Tensor norm, weight, bias;

 private:
  void register_weights() override;
  void bind(Context& ctx, std::span<const TensorView> views,
            std::shared_ptr<Layer>& bound) const override;

  NormLinearShape shape_;
  RmsNormOptions options_;
};
TORCH_MODULE(NormLinear);

struct MlpShape {
  std::int64_t width = 0;
  std::int64_t hidden = 0;
  bool norm = false;  ///< an RMSNorm of x
  bool bias = false;  ///< in both projections
};

/// amaxis::Mlp, likewise.
class MlpImpl final : public Fp8Module<MlpImpl> {
 public:
  MlpImpl(Recipe recipe, std::string name, const MlpShape& shape,
          GateFunction gate = GateFunction::silu, const RmsNormOptions& options = {});

  /// `x` is [..., width].
  at::Tensor forward(const at::Tensor& x);

  std::vector<at::Tensor> weights() const override {
    return {gate_up, down, norm, gate_up_bias, down_bias};
  }

  at::Tensor gate_up, down, norm, gate_up_bias, down_bias;

 private:
  void register_weights() override;
  void bind(Context& ctx, std::span<const TensorView> views,
            std::shared_ptr<Layer>& bound) const override;

  MlpShape shape_;
  GateFunction gate_;
  RmsNormOptions options_;
};
TORCH_MODULE(Mlp);

}  // namespace amaxis::nn
