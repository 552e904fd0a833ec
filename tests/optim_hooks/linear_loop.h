#pragma once

#include <string>
#include <vector>

#include "amaxis/core/copy.h"
#include "amaxis/layers/linear.h"
#include "amaxis/optim_hooks/adamw.h"
#include "amaxis/optim_hooks/step_hooks.h"

namespace amaxis::test {

/// The smallest whole training loop: one layer that learns to give zeros.
struct LinearLoop {
  static Tensor pattern(Context& ctx, DType dtype, int seed, float size) {
    std::vector<float> values(16 * 16);
    for (int i = 0; i < 16 * 16; ++i) {
      values[i] = size * static_cast<float>((i * 37 + seed * 11) % 101 - 50) / 50;
    }
    return from_floats(ctx, values, dtype, {16, 16});
  }

  LinearLoop(Context& context, Scaling scaling)
      : ctx(context), layer(ctx, LayerRecipe{.scaling = scaling}, "up", weight) {
    optimizer.set_learning_rate(rate);
    feed(0, 1);
  }

  /// Sets a step's input and learning rate.
  void feed(int number, float size) {
    copy(ctx, pattern(ctx, DType::bf16, number, size), x);
    copy(ctx,
         from_floats(ctx, std::vector{0.01f * static_cast<float>(number + 1)}, DType::f32, {1}),
         rate);
  }

  void step() {
    const Linear::Saved saved = layer.forward(ctx, x, y);
    layer.backward(ctx, saved, y, {.weight = gradient});
    optimizer.step(ctx, hooks.before_step(ctx, {gradient}, {.clip = 1.0f}));
    hooks.after_step(ctx);
  }

  std::vector<float> evaluate() {
    layer.evaluate(ctx, pattern(ctx, DType::bf16, 99, 1), y);
    return to_floats(ctx, y);
  }

  /// The bytes of a checkpoint.
  std::string state() {
    TensorFile file;
    file.put(ctx, "weight", weight);
    optimizer.save(ctx, file);
    hooks.save(ctx, file);
    std::string bytes;
    for (const std::string& name : file.names()) {
      bytes.append(file.at(name).data<const char>(), file.at(name).bytes());
    }
    return bytes;
  }

  Context& ctx;
  Tensor weight = pattern(ctx, DType::f32, 5, 0.1f);
  Tensor gradient{ctx, DType::f32, {16, 16}};
  Tensor x{ctx, DType::bf16, {16, 16}};
  Tensor y{ctx, DType::bf16, {16, 16}};
  Tensor rate{ctx, DType::f32, {1}};
  Linear layer;
  StepHooks hooks{ctx, {&layer}};
  AdamW optimizer{ctx, {{"up", weight, gradient}}};
};

}  // namespace amaxis::test
