#pragma once

#include <amaxis/layers/linear.h>
#include <amaxis/torch/torch.h>
#include <torch/torch.h>

#include <sstream>

#include "support/values.h"

namespace amaxis::test {

constexpr LayerRecipe kPlain{.scaling = Scaling::none};
constexpr LayerRecipe kDelayedScaling{.scaling = Scaling::delayed};

/// Runs on the CPU, and on a GPU if torch has one.
class TorchTest : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (device().is_cuda() && !torch::cuda::is_available()) GTEST_SKIP() << "no GPU";
    torch::manual_seed(0);
  }

  static torch::Device device() { return {GetParam()}; }
  static torch::Tensor leaf(at::IntArrayRef sizes, torch::Dtype type = torch::kFloat) {
    return torch::randn(sizes).to(device(), type).requires_grad_();
  }

  static ::testing::AssertionResult close(const torch::Tensor& got, const torch::Tensor& expected,
                                          double tolerance = 1e-5) {
    if (got.sizes() != expected.sizes())
      return ::testing::AssertionFailure() << "shape " << got.sizes();
    const torch::Tensor exact = expected.to(torch::kDouble);
    const auto error = ((got.to(torch::kDouble) - exact).norm() / exact.norm()).item<double>();
    return ::testing::AssertionResult(error <= tolerance) << "relative error " << error;
  }

  /// The two results agree, and so do their gradients for one random upstream gradient.
  static void expect_same_function(const torch::Tensor& got, const torch::Tensor& expected,
                                   const std::vector<torch::Tensor>& inputs,
                                   double tolerance = 1e-5) {
    EXPECT_TRUE(close(got, expected, tolerance));
    const torch::Tensor upstream = torch::randn_like(got);
    const auto ours = torch::autograd::grad({got}, inputs, {upstream}, /*retain_graph=*/true);
    const auto theirs =
        torch::autograd::grad({expected}, inputs, {upstream}, /*retain_graph=*/true);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      EXPECT_TRUE(close(ours[i], theirs[i], tolerance)) << "the gradient of input " << i;
    }
  }

  static ScalingSnapshot state_of(nn::LayerOwner& module) {
    return module.layer()->linears().front()->scaling().read(
        nn::current_context(module.weights().front().device()));
  }
};

}  // namespace amaxis::test

#define AMAXIS_ON_TORCH_DEVICES(Suite)                                \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::Values("cpu", "cuda"), \
                           [](const auto& instance) { return instance.param; })
