// An ordinary libtorch loop. The lines marked FP8 are all that amaxis changes.
// Usage: amaxis-libtorch-example RECIPE CHECKPOINT
#include <amaxis/torch/torch.h>
#include <torch/torch.h>

#include <iostream>

namespace {

constexpr std::int64_t kTokens = 16;
constexpr std::int64_t kWidth = 64;

struct ModelImpl : torch::nn::Module {
  explicit ModelImpl(const amaxis::Recipe& recipe)
      : attention(recipe, "attention", amaxis::nn::AttentionShape{.width = kWidth},  // FP8
                  amaxis::Attention::Options{.heads = 4}),
        up(recipe, "up", torch::nn::LinearOptions(kWidth, 4 * kWidth)),       // FP8
        down(recipe, "down", torch::nn::LinearOptions(4 * kWidth, kWidth)) {  // FP8
    register_module("embedding", embedding);
    register_module("attention", attention);
    register_module("up", up);
    register_module("down", down);
    register_module("head", head);
  }

  torch::Tensor forward(const torch::Tensor& ids) {
    torch::Tensor x = embedding(ids);
    x = x + attention(torch::layer_norm(x, {kWidth}));
    x = x + down(torch::gelu(up(torch::layer_norm(x, {kWidth}))));
    return head(x);
  }

  torch::nn::Embedding embedding{kTokens, kWidth};
  amaxis::nn::Attention attention;
  amaxis::nn::Linear up;
  amaxis::nn::Linear down;
  torch::nn::Linear head{kWidth, kTokens};
};
TORCH_MODULE(Model);

// The task is to repeat the token before the present one.
torch::Tensor loss_of_batch(Model& model, torch::Device device) {
  const torch::Tensor ids = torch::randint(kTokens, {16, 24}, torch::kLong).to(device);
  const torch::Tensor logits = model(ids).slice(1, 1);
  return torch::cross_entropy_loss(logits.flatten(0, 1), ids.slice(1, 0, -1).flatten());
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: amaxis-libtorch-example RECIPE CHECKPOINT");
  torch::manual_seed(0);
  const torch::Device device = torch::cuda::is_available() ? torch::kCUDA : torch::kCPU;
  Model model(amaxis::Recipe::load(argv[1]));
  if (std::filesystem::exists(argv[2])) torch::load(model, argv[2]);  // the scaling state too
  model->to(device);
  torch::optim::AdamW optimizer(model->parameters(), 3e-3);
  amaxis::nn::StepHooks hooks(model);  // FP8

  for (int step = 1; step <= 150; ++step) {
    optimizer.zero_grad();
    const torch::Tensor loss = loss_of_batch(model, device);
    loss.backward();
    hooks.step(optimizer, {.clip = 1.0f});  // FP8: in place of optimizer.step()
    if (step == 1 || step % 50 == 0)
      std::cout << "step " << step << ": loss " << loss.item<float>() << '\n';
  }
  torch::save(model, argv[2]);

  model->eval();
  const torch::NoGradGuard no_grad;
  std::cout << "held-out: loss " << loss_of_batch(model, device).item<float>() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
