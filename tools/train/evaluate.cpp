#include "train/evaluate.h"

#include <algorithm>
#include <cmath>

#include "amaxis/core/copy.h"
#include "amaxis/layers/cross_entropy.h"

namespace amaxis::tools {
namespace {

Tensor upload_bytes(Context& ctx, std::string_view text) {
  const auto* first = reinterpret_cast<const std::uint8_t*>(text.data());
  const std::vector<std::int32_t> bytes(first, first + text.size());
  Tensor tensor(ctx, DType::i32, {std::ssize(bytes)});
  copy(ctx, TensorView(bytes.data(), DType::i32, Device::cpu(), tensor.shape()), tensor);
  return tensor;
}

// Windows of `length`; the last may be shorter.
SequencePlan windows_of(Context& ctx, std::int64_t tokens, std::int64_t length) {
  std::vector<std::int64_t> offsets = {0};
  while (offsets.back() < tokens) {
    offsets.push_back(std::min(offsets.back() + length, tokens));
  }
  return {ctx, offsets};
}

char draw_byte(std::vector<float> logits, std::mt19937_64& generator) {
  constexpr float kTemperature = 0.8f;
  const float largest = *std::max_element(logits.begin(), logits.end());
  for (float& logit : logits) {
    logit = std::exp((logit - largest) / kTemperature);
  }
  return static_cast<char>(std::discrete_distribution<>(logits.begin(), logits.end())(generator));
}

}  // namespace

double validation_loss(Context& ctx, Model& model, const TrainFlags& flags, std::string_view text) {
  const Tensor bytes = upload_bytes(ctx, text);
  const Tensor loss(ctx, DType::f32, {1});
  const std::int64_t predictions = std::ssize(text) - 1;
  const std::int64_t microbatch = flags.batch / flags.accumulate * flags.length;
  double total = 0;
  for (std::int64_t begin = 0; begin < predictions; begin += microbatch) {
    const std::int64_t end = std::min(begin + microbatch, predictions);
    const SequencePlan plan = windows_of(ctx, end - begin, flags.length);
    const Tensor logits = model.forward({ctx, plan}, bytes.slice(0, begin, end));
    cross_entropy(ctx, logits, bytes.slice(0, begin + 1, end + 1), {.loss = loss}, {.scale = 1.0f});
    total += to_floats(ctx, loss)[0];
  }
  return total / static_cast<double>(predictions);
}

std::string generate(Context& ctx, Model& model, const TrainFlags& flags, std::string_view prompt) {
  constexpr std::int64_t kMaxContext = 64;  // each byte reruns the model on this many
  std::mt19937_64 generator(flags.seed);
  std::string text(prompt);
  for (std::int64_t i = 0; i < flags.sample; ++i) {
    const std::int64_t tokens = std::min({std::ssize(text), flags.length, kMaxContext});
    const SequencePlan plan = SequencePlan::uniform(ctx, 1, tokens);
    const Tensor logits =
        model.forward({ctx, plan}, upload_bytes(ctx, text.substr(text.size() - tokens)));
    text += draw_byte(to_floats(ctx, logits.select(0, tokens - 1)), generator);
  }
  return text;
}

}  // namespace amaxis::tools
