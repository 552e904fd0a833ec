#include <cmath>
#include <random>

#include "amaxis/fp8/advance.h"
#include "support/matrices.h"

namespace amaxis::test {
namespace {

class Delayed : public DeviceTest {
 protected:
  struct Cast {
    Tensor codes;
    Tensor scale;
  };

  Cast cast(ScalingState& state, const TensorView& x, Role role = Role::input,
            const DelayedOptions& options = {}) {
    Cast result{{ctx(), state.recipe().formats[role], x.shape()}, {ctx(), DType::f32, {1}}};
    quantize_delayed(ctx(), x, state, role, {.codes = result.codes, .scale = result.scale},
                     options);
    return result;
  }

  void observe_and_advance(ScalingState& state, float amax) {
    cast(state, tensor({amax}, DType::f32, {1}));
    delayed_advance(ctx(), ScalingGroup(ctx(), {&state}));
  }
};
AMAXIS_ON_EVERY_DEVICE(Delayed);

LayerRecipe random_recipe(std::mt19937& random) {
  const int lengths[] = {1, 2, 5, 700};
  return {.scaling = random() % 4 == 0 ? Scaling::current : Scaling::delayed,
          .formats = {kFp8Types[random() % 2], kFp8Types[random() % 2], kFp8Types[random() % 2]},
          .margin = static_cast<int>(random() % 3),
          .power_of_two_scale = random() % 2 == 0,
          .amax_history_len = lengths[random() % 4],
          .amax_compute_algo = static_cast<AmaxComputeAlgo>(random() % 2),
          .scaling_interval = static_cast<std::int64_t>(1 + random() % 3),
          .on_bad_amax = static_cast<OnBadAmax>(random() % 2),
          .first_step = static_cast<FirstStep>(random() % 2)};
}

std::vector<float> eventful_values(std::mt19937& random) {
  std::vector<float> values =
      random_values(20, random(), std::ldexp(1.0f, int(random() % 40) - 20));
  const auto event = random() % 8;
  if (event == 0) values[3] = NAN;
  if (event == 1) values[19] = -INFINITY;
  if (event == 2) values.assign(20, 0.0f);
  if (event == 3) values.clear();
  return values;
}

TEST_P(Delayed, LayersWithRandomRecipesFollowTheReferenceInOneLaunch) {
  constexpr int kLayers = 12;
  std::mt19937 random(1);
  std::vector<reference::DelayedScaling> expected;
  std::vector<ScalingState> states;
  std::vector<ScalingState*> pointers;
  states.reserve(kLayers);
  for (int layer = 0; layer < kLayers; ++layer) {
    expected.emplace_back(random_recipe(random));
    pointers.push_back(&states.emplace_back(ctx(), expected.back().recipe));
  }
  const ScalingGroup group(ctx(), pointers);

  for (int step = 0; step < 12; ++step) {
    for (int call = 0; call < 3 * kLayers; ++call) {
      const auto layer = random() % kLayers;
      const Role role = kRoles[random() % 3];
      const DelayedOptions options{.observe = random() % 5 != 0};
      const std::vector<float> values = eventful_values(random);
      const Tensor x = tensor(values, DType::f32, {1, std::ssize(values)});
      const Cast got = cast(states[layer], x, role, options);
      const auto wanted = expected[layer].quantize(reference::read(ctx(), x), role, options);
      ASSERT_EQ(floats(got.scale)[0], wanted.scale);
      ASSERT_EQ(code_bytes(ctx(), got.codes), code_bytes(wanted.codes));
      ASSERT_EQ(states[layer].read(ctx()), expected[layer].state);
    }
    const std::int64_t launches = ctx().stats().kernel_launches;
    delayed_advance(ctx(), group);
    EXPECT_EQ(ctx().stats().kernel_launches, launches + 1);
    for (int layer = 0; layer < kLayers; ++layer) {
      expected[layer].advance();
      ASSERT_EQ(states[layer].read(ctx()), expected[layer].state) << step << " " << layer;
    }
  }
}

TEST_P(Delayed, TheLongestHistoryShiftsWhole) {
  constexpr int kLength = 65536;
  ScalingState state(ctx(), {.scaling = Scaling::delayed, .amax_history_len = kLength});
  ScalingSnapshot expected = state.read(ctx());
  for (int i = 0; i < kLength; ++i) {
    expected.history[2 * i] = static_cast<float>(i + 1);
  }
  state.write(ctx(), expected);
  observe_and_advance(state, 0.5f);

  for (int i = 0; i < kLength; ++i) {
    expected.history[2 * i] = i == 0 ? 0.5f : static_cast<float>(i);
  }
  EXPECT_TRUE(is_identical(state.read(ctx()).history, expected.history));
  EXPECT_EQ(state.read(ctx()).scales[0], (kLength - 1) / 448.0f);
}

TEST_P(Delayed, OneNanInALargeTensorVoidsItsWholeAmax) {
  std::vector<float> values(300000, 5.0f);
  values[200000] = NAN;
  ScalingState state(ctx(), {.scaling = Scaling::delayed, .first_step = FirstStep::unit});
  cast(state, tensor(values, DType::bf16, {300, 1000}));
  EXPECT_EQ(state.read(ctx()).pending, (std::array<float, 9>{0, 1, 1}));
}

TEST_P(Delayed, OldBytesKeepTheScaleTheyWereCastWith) {
  ScalingState state(ctx(), {.scaling = Scaling::delayed});
  observe_and_advance(state, 448.0f);
  const Cast old = cast(state, tensor({2.0f, -3.0f}, DType::f32, {2}));
  observe_and_advance(state, 44800.0f);
  ASSERT_EQ(state.read(ctx()).scales[0], 100.0f);

  const Tensor back(ctx(), DType::f32, {2});
  dequantize(ctx(), old.codes, old.scale, back);
  EXPECT_EQ(floats(back), (std::vector<float>{2.0f, -3.0f}));
}

TEST_P(Delayed, ImpossibleStatesAndGroupsAreRefused) {
  ScalingState state(ctx(), {.scaling = Scaling::delayed});
  const ScalingSnapshot before = state.read(ctx());
  ScalingSnapshot bad = before;
  bad.scales[1] = 0.0f;
  EXPECT_REFUSED(state.write(ctx(), bad), "scales");
  EXPECT_REFUSED(state.write(ctx(), ScalingSnapshot{}), "history");
  EXPECT_REFUSED(ScalingGroup(ctx(), {&state, &state}), "states[1]", "repeat");
  EXPECT_REFUSED(ScalingState(ctx(), {.amax_history_len = 0}), "amax_history_len");
  EXPECT_EQ(state.read(ctx()), before);
}

}  // namespace
}  // namespace amaxis::test
