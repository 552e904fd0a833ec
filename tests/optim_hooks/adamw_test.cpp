#include "amaxis/optim_hooks/adamw.h"
#include <cmath>
#include "amaxis/reference/optimizer.h"
#include "support/operator_test.h"

namespace amaxis::test {
namespace {

constexpr AdamWOptions kOptions{
    .learning_rate = 0.1f, .beta1 = 0.8f, .beta2 = 0.95f, .epsilon = 1e-3f, .weight_decay = 0.2f};

class Optimizer : public OperatorTest {
 protected:
  // The same values at each call: long, short, empty and unaligned, with every gradient type.
  std::vector<Parameter> make_parameters() {
    const std::int64_t sizes[] = {33001, 0, 1, 16384, 45, 64};
    std::vector<Parameter> parameters;
    for (int i = 0; i < std::ssize(sizes); ++i) {
      const auto make = [&](DType dtype, int shift) {
        return memory_.emplace_back(random(dtype, {sizes[i] + shift}, i))
            .slice(0, shift, shift + sizes[i]);
      };
      parameters.push_back({"p" + std::to_string(i), make(DType::f32, i == 4),
                            make(kFloatTypes[(i + 2) % 3], i == 5), i % 2 == 0});
    }
    return parameters;
  }

  void set_gradients(const AdamW& optimizer, std::uint32_t seed) {
    for (const TensorView& gradient : optimizer.gradients()) {
      cast(ctx(), random(DType::f32, gradient.shape(), 100 + seed++), gradient);
    }
  }

  static void step(Context& on, AdamW& optimizer) {
    optimizer.step(on, StepCheck(on, optimizer.gradients(), {.clip = 50}));
  }

  // The values and the optimizer's state, as bytes.
  std::vector<std::byte> snapshot(const AdamW& optimizer,
                                  const std::vector<Parameter>& parameters) {
    TensorFile file;
    optimizer.save(ctx(), file);
    for (const Parameter& parameter : parameters) {
      file.put(ctx(), parameter.name, parameter.value);
    }
    return file.serialize();
  }

 private:
  std::vector<Tensor> memory_;
};
AMAXIS_ON_EVERY_DEVICE(Optimizer);

TEST_P(Optimizer, FollowsTheReference) {
  const std::vector<Parameter> parameters = make_parameters();
  AdamW optimizer(ctx(), parameters, kOptions);
  std::vector<reference::AdamW> expected;
  expected.reserve(parameters.size());
  for (const Parameter& parameter : parameters) {
    expected.emplace_back(read(parameter.value), parameter.decays);
  }
  AdamWOptions options = kOptions;
  for (int count = 0; count < 4; ++count) {
    optimizer.set_learning_rate(options.learning_rate *= 0.75f);
    set_gradients(optimizer, 10 * count);
    std::vector<reference::Matrix> gradients;
    for (const TensorView& gradient : optimizer.gradients()) {
      gradients.push_back(read(gradient));
    }
    const double factor = reference::clip_factor(reference::gradient_norm(gradients), 50);
    ASSERT_LT(factor, 0.5);
    step(ctx(), optimizer);
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      expected[i].step(factor * gradients[i], options);
      const std::span<const double> values(expected[i].value.data(), expected[i].value.size());
      EXPECT_TRUE(is_close(floats(parameters[i].value), values, tolerance_of(DType::f32))) << i;
    }
  }
  EXPECT_EQ(optimizer.steps(ctx()), 4);
}

TEST_P(Optimizer, TheFirstStepMovesByTheLearningRate) {
  const Tensor value = tensor({2, 2, 2}, DType::f32, {3});
  const Tensor gradient = tensor({5, -0.125f, 0}, DType::bf16, {3});
  AdamW optimizer(ctx(), {{"w", value, gradient}}, {.learning_rate = 0.5f, .weight_decay = 0.25f});
  step(ctx(), optimizer);
  EXPECT_TRUE(is_close(floats(value), std::vector<float>{1.25f, 2.25f, 1.75f}, 1e-6));
}

TEST_P(Optimizer, ARateOnTheDeviceIsReadByEachStep) {
  const std::vector<Parameter> first = make_parameters();
  const std::vector<Parameter> second = make_parameters();
  AdamW on_host(ctx(), first, kOptions);
  AdamW on_device(ctx(), second, kOptions);
  const Tensor rate = poisoned(DType::f32, {1});
  on_device.set_learning_rate(rate);
  const auto step_both = [&](float host_rate) {
    on_host.set_learning_rate(host_rate);
    step(ctx(), on_host);
    step(ctx(), on_device);
    EXPECT_TRUE(snapshot(on_device, second) == snapshot(on_host, first)) << host_rate;
  };
  for (const float value : {0.3f, 0.007f}) {
    copy(ctx(), tensor({value}, DType::f32, {1}), rate);
    step_both(value);
  }
  on_device.set_learning_rate(0.02f);
  EXPECT_REFUSED(on_device.set_learning_rate(poisoned(DType::bf16, {1})), "rate", "f32", "bf16");
  EXPECT_REFUSED(on_device.set_learning_rate(poisoned(DType::f32, {2})), "rate", "[1]", "[2]");
  EXPECT_REFUSED(on_device.set_learning_rate(TensorView{}), "set_learning_rate", "none");
  step_both(0.02f);
}

TEST_P(Optimizer, ASkippedStepChangesNothing) {
  const std::vector<Parameter> parameters = make_parameters();
  AdamW optimizer(ctx(), parameters, kOptions);
  step(ctx(), optimizer);
  const std::vector<std::byte> before = snapshot(optimizer, parameters);
  cast(ctx(), tensor({INFINITY}, DType::f32, {1}), parameters[2].gradient);
  step(ctx(), optimizer);
  EXPECT_TRUE(snapshot(optimizer, parameters) == before);
  EXPECT_EQ(optimizer.steps(ctx()), 1);
}

TEST_P(Optimizer, ResumesBitIdenticallyOnOtherThreads) {
  const std::vector<Parameter> first = make_parameters();
  const std::vector<Parameter> second = make_parameters();
  AdamW original(ctx(), first, kOptions);
  AdamW resumed(ctx(), second, kOptions);
  step(ctx(), original);
  const TensorFile file = TensorFile::parse(snapshot(original, first));
  resumed.load(ctx(), file);
  for (const Parameter& parameter : second) {
    copy(ctx(), file.at(parameter.name), parameter.value);
  }
  for (const auto& [optimizer, threads] : {std::pair{&original, 1}, {&resumed, 3}}) {
    set_gradients(*optimizer, 7);
    ctx().synchronize();
    const auto other = make_context({.threads = threads});
    step(*other, *optimizer);
    other->synchronize();
  }
  EXPECT_EQ(resumed.steps(ctx()), 2);
  EXPECT_TRUE(snapshot(resumed, second) == snapshot(original, first));
}

TEST_P(Optimizer, ASteadyStepTakesFourLaunchesAtMostAndNeverWaits) {
  AdamW optimizer(ctx(), make_parameters());
  step(ctx(), optimizer);
  const ContextStats before = ctx().stats();
  step(ctx(), optimizer);
  EXPECT_LE(ctx().stats().kernel_launches, before.kernel_launches + 4);
  EXPECT_EQ(ctx().stats().host_synchronizations, before.host_synchronizations);
  EXPECT_EQ(ctx().stats().system_allocations, before.system_allocations);
}

TEST_P(Optimizer, CountsStepsWithNoParameters) {
  AdamW optimizer(ctx(), {});
  step(ctx(), optimizer);
  EXPECT_EQ(optimizer.steps(ctx()), 1);
}

TEST_P(Optimizer, LoadsAllOrNothing) {
  const std::vector<Parameter> parameters = make_parameters();
  AdamW optimizer(ctx(), parameters, kOptions);
  step(ctx(), optimizer);
  const std::vector<std::byte> before = snapshot(optimizer, parameters);
  const auto load_fresh = [&](std::size_t count, const std::string& name, const TensorView& view) {
    TensorFile saved;
    AdamW(ctx(), {parameters.begin(), parameters.begin() + count}).save(ctx(), saved);
    TensorFile file;
    file.put(ctx(), name, view);
    for (const std::string& other : saved.names()) {
      if (other != name) file.put(ctx(), other, saved.at(other));
    }
    optimizer.load(ctx(), file);
  };
  const Tensor three = random(DType::f32, {3}, 1);
  EXPECT_REFUSED(load_fresh(5, "unrelated", three), "AdamW::load", "first_moment.p5", "none");
  EXPECT_REFUSED(load_fresh(6, "adamw.second_moment.p5", three), "p5", "[64]", "[3]");
  EXPECT_REFUSED(load_fresh(6, "adamw.first_moment.gone", three), "gone", "none of");
  EXPECT_REFUSED(load_fresh(6, "adamw.steps", indices({-1}).reshape({})), "adamw.steps", "-1");
  EXPECT_TRUE(snapshot(optimizer, parameters) == before);
}

TEST_P(Optimizer, RefusesBadOptionsAndParameters) {
  EXPECT_REFUSED(AdamW(ctx(), {}, {.learning_rate = -1}), "AdamW", "learning_rate", "-1");
  EXPECT_REFUSED(AdamW(ctx(), {}, {.beta1 = 1}), "beta1", "below 1");
  EXPECT_REFUSED(AdamW(ctx(), {}, {.beta2 = NAN}), "beta2", "nan");
  EXPECT_REFUSED(AdamW(ctx(), {}, {.epsilon = 0}), "epsilon", "above 0");
  EXPECT_REFUSED(AdamW(ctx(), {}, {.weight_decay = INFINITY}), "weight_decay", "inf");
  EXPECT_REFUSED(AdamW(ctx(), {}).set_learning_rate(NAN), "learning_rate", "nan");

  const Tensor memory = random(DType::f32, {4, 8}, 1);
  const auto row = [&](int index) { return memory.select(0, index); };
  const auto beside_a = [&](const Parameter& second) {
    return AdamW(ctx(), {{"a", row(0), row(1)}, second});
  };
  EXPECT_REFUSED(beside_a({"a", row(2), row(3)}), "'a' twice");
  EXPECT_REFUSED(beside_a({"b", row(0), row(3)}), "value of 'a'", "value of 'b'", "overlaps");
  EXPECT_REFUSED(beside_a({"b", row(2), row(3).slice(0, 0, 7)}), "gradient of 'b'", "[8]", "[7]");
  EXPECT_REFUSED(beside_a({"b", random(DType::bf16, {8}, 1), row(3)}), "value of 'b'", "f32");
  EXPECT_REFUSED(beside_a({"b", row(2)}), "gradient of 'b'", "none");
}

}  // namespace
}  // namespace amaxis::test
