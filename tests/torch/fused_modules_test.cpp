// NormLinear, Mlp, and the norm, gates and loss as functions.

#include "torch_test.h"

namespace amaxis::test {
namespace {

class TorchFused : public TorchTest {};
AMAXIS_ON_TORCH_DEVICES(TorchFused);

TEST_P(TorchFused, NormLinearIsANormAndALinear) {
  nn::NormLinear layer(kPlain, "in", nn::NormLinearShape{24, 16, true}, RmsNormOptions{0.5f});
  layer->to(device());
  const torch::Tensor x = leaf({3, 5, 24});
  const torch::Tensor normed = torch::rms_norm(x, {24}, layer->norm, 0.5);
  expect_same_function(layer(x), torch::linear(normed, layer->weight, layer->bias),
                       {x, layer->norm, layer->weight, layer->bias});
  expect_same_function(nn::rms_norm(x, layer->norm, {0.5f}), normed, {x, layer->norm});
}

TEST_P(TorchFused, MlpEqualsItsPartsInFp8AndKeepsItsStateInAClone) {
  nn::Mlp mlp(kDelayedScaling, "mlp", nn::MlpShape{24, 16, true, true}, GateFunction::gelu);
  mlp->to(device());
  nn::Linear gate_up(kDelayedScaling, "gate_up", mlp->gate_up, mlp->gate_up_bias);
  nn::Linear down(kDelayedScaling, "down", mlp->down, mlp->down_bias);
  const torch::Tensor x = leaf({7, 24});
  const std::vector<torch::Tensor> halves = gate_up(nn::rms_norm(x, mlp->norm)).chunk(2, -1);
  std::vector<torch::Tensor> inputs = mlp->parameters();
  inputs.push_back(x);
  expect_same_function(mlp(x), down(nn::gated(halves[0], halves[1], GateFunction::gelu)), inputs,
                       0);

  nn::StepHooks(mlp).after_step();
  const auto clone = std::dynamic_pointer_cast<nn::MlpImpl>(mlp->clone());
  EXPECT_EQ(state_of(*clone), state_of(*mlp));
  EXPECT_EQ(state_of(*clone).step, 1);
}

TEST_P(TorchFused, TheGateAndTheLossMatchTorchs) {
  const torch::Tensor gate = leaf({4, 9});
  const torch::Tensor up = leaf({4, 9});
  const torch::Tensor targets = torch::tensor({3, -100, 8, 0}, torch::kLong).to(device());
  expect_same_function(nn::cross_entropy(nn::gated(gate, up), targets),
                       torch::cross_entropy_loss(torch::silu(gate) * up, targets), {gate, up});
}

}  // namespace
}  // namespace amaxis::test
