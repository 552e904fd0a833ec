#include "amaxis/reference/optimizer.h"

#include <fmt/core.h>

#include "amaxis/core/copy.h"
#include "check/generator.h"
#include "check/operators.h"
#include "check/trial.h"

namespace amaxis::tools {
namespace {

using reference::Matrix;

constexpr AdamWOptions kOptions{.learning_rate = 0.1f, .beta2 = 0.95f, .weight_decay = 0.1f};
constexpr float kClip = 4.0f;
constexpr int kSteps = 3;

// The input "gradients" has one row for each step.
void run(Trial& trial) {
  Context& ctx = trial.ctx();
  const TensorView gradients = trial.input("gradients");
  const TensorView value = trial.result_from("value", trial.host_input("value"));
  const Tensor gradient(ctx, gradients.dtype(), value.shape());
  AdamW optimizer(ctx, {{"value", value, gradient}}, kOptions);
  for (std::int64_t step = 0; step < gradients.size(0); ++step) {
    copy(ctx, gradients.select(0, step), gradient);
    const StepCheck check(ctx, optimizer.gradients(), {.clip = kClip});
    optimizer.step(ctx, check);
    trial.result_from("norms", check.device_values().slice(0, 0, 1));
  }
}

void add_case(Generator& generator, std::int64_t size, DType dtype) {
  generator.begin(fmt::format("{} values, {} gradients", size, to_string(dtype)), {});
  reference::AdamW expected(
      generator.input("value", generator.random(1, size), DType::f32, {size}));
  const Matrix gradients = generator.input("gradients", generator.random(kSteps, size), dtype);
  Matrix norms(1, kSteps);
  for (int step = 0; step < kSteps; ++step) {
    const Matrix gradient = gradients.row(step);
    norms(step) = reference::gradient_norm({&gradient, 1});
    expected.step(reference::clip_factor(norms(step), kClip) * gradient, kOptions);
  }
  generator.expect("norms", norms, 0x1p-23 * norms.norm());
  generator.expect("value", expected.value, kSteps * 0x1p-22 * expected.value.norm());
  generator.finish();
}

void generate(Generator& generator) {
  for (const DType dtype : kFloatTypes) {
    add_case(generator, 7, dtype);
    add_case(generator, 40003, dtype);
  }
  if (generator.options().large) add_case(generator, 4000037, DType::f32);
}

}  // namespace

Operator adamw_operator() {
  return {.name = "adamw", .run = run, .generate = generate};
}

}  // namespace amaxis::tools
