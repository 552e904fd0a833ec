#pragma once

#include <torch/nn/modules/linear.h>

#include "amaxis/torch/fp8_module.h"

namespace amaxis::nn {

/// torch::nn::Linear in FP8, with the same parameters. `name` picks the recipe's overrides.
class LinearImpl final : public Fp8Module<LinearImpl> {
 public:
  LinearImpl(Recipe recipe, std::string name, const torch::nn::LinearOptions& options);
  /// Shares the parameters of `original`.
  LinearImpl(Recipe recipe, std::string name, const torch::nn::Linear& original);
  /// Shares `matrix` [out, in] and `offsets` [out], which may be undefined.
  LinearImpl(Recipe recipe, std::string name, const at::Tensor& matrix, const at::Tensor& offsets);

  /// From [..., in] to [..., out], in x's type.
  at::Tensor forward(const at::Tensor& x);

  std::vector<at::Tensor> weights() const override { return {weight, bias}; }

  at::Tensor weight;
  at::Tensor bias;

 private:
  void register_weights() override;
  void adopt(const at::Tensor& matrix, const at::Tensor& offsets);
  void bind(Context& ctx, std::span<const TensorView> views,
            std::shared_ptr<Layer>& bound) const override;

  torch::nn::LinearOptions options_;
};
TORCH_MODULE(Linear);

}  // namespace amaxis::nn
