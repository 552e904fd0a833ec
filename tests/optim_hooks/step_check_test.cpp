#include "amaxis/optim_hooks/step_check.h"
#include <cfloat>
#include <cmath>
#include "amaxis/reference/optimizer.h"
#include "support/operator_test.h"

namespace amaxis::test {
namespace {

class GradientCheck : public OperatorTest {};
AMAXIS_ON_EVERY_DEVICE(GradientCheck);

// More tensors than one launch takes, of every type, with some empty, unaligned or long.
std::vector<TensorView> many_gradients(Context& ctx, std::vector<Tensor>& memory) {
  std::vector<TensorView> gradients;
  for (int i = 0; i < 140; ++i) {
    const std::int64_t size = i % 67 == 0 ? 33001 : i % 23;
    memory.push_back(from_floats(ctx, random_values(size + 1, i), kFloatTypes[i % 3], {size + 1}));
    gradients.push_back(memory.back().slice(0, i % 2, i % 2 + size));
  }
  return gradients;
}

TEST_P(GradientCheck, FindsTheNormAndFactorWithoutWaiting) {
  std::vector<Tensor> memory;
  const std::vector<TensorView> gradients = many_gradients(ctx(), memory);
  std::vector<reference::Matrix> values(gradients.size());
  std::ranges::transform(gradients, values.begin(), [&](const auto& view) { return read(view); });
  const double norm = reference::gradient_norm(values);
  for (const float clip : {0.0f, 1.5f, 1e4f, INFINITY}) {
    const std::int64_t waits = ctx().stats().host_synchronizations;
    const StepCheck check(ctx(), gradients, {.clip = clip});
    EXPECT_EQ(ctx().stats().host_synchronizations, waits);
    const StepCheck::Values got = check.read(ctx());
    EXPECT_FLOAT_EQ(got.norm, norm);
    EXPECT_FLOAT_EQ(got.factor, reference::clip_factor(norm, clip));
    EXPECT_FALSE(got.skip);
    EXPECT_EQ(floats(check.device_values()), (std::vector<float>{got.norm, got.factor, 0}));
  }
  EXPECT_EQ(read(gradients[0]), values[0]);

  const Tensor verdict = poisoned(DType::f32, {3});
  const auto run = [&](Context& other) {
    copy(other, StepCheck(other, gradients, {.clip = 1}).device_values(), verdict);
  };
  expect_repeatable(run, {verdict});
}

TEST_P(GradientCheck, NeitherOverflowsNorUnderflows) {
  const auto check_of = [&](float first, float second) {
    const Tensor gradient = tensor({first, second}, DType::f32, {2});
    return StepCheck(ctx(), {{gradient}}, {.clip = 1024}).read(ctx());
  };
  for (const float unit : {0x1p-149f, 0x1p-100f, 0x1p100f, 0x1p125f}) {
    EXPECT_EQ(check_of(3 * unit, -4 * unit).norm, 5 * unit);
  }
  const StepCheck::Values largest = check_of(FLT_MAX, FLT_MAX);
  EXPECT_EQ(largest.norm, FLT_MAX);
  EXPECT_FLOAT_EQ(largest.factor, 1024 / (std::sqrt(2.0) * FLT_MAX));
  EXPECT_FALSE(largest.skip);
  EXPECT_EQ(check_of(0, 0).factor, 1);
  EXPECT_EQ(floats(StepCheck(ctx(), {}).device_values()), (std::vector<float>{0, 1, 0}));
}

TEST_P(GradientCheck, SkipsForOneValueThatIsNotFinite) {
  for (const DType dtype : kFloatTypes) {
    for (const float bad : {NAN, INFINITY, -INFINITY}) {
      std::vector<float> values(16403, 1);
      values[std::isnan(bad) ? 16402 : 77] = bad;
      const Tensor good = random(DType::f32, {9}, 1);
      const Tensor spoiled = tensor(values, dtype, {16403});
      const TensorView gradients[] = {good, spoiled};
      const StepCheck::Values got = StepCheck(ctx(), gradients).read(ctx());
      EXPECT_TRUE(got.skip);
      EXPECT_FALSE(std::isfinite(got.norm));
      EXPECT_EQ(got.factor, 0);

      EXPECT_TRUE(StepCheck(ctx(), gradients, {.apply = true}).read(ctx()).skip);
      EXPECT_EQ(floats(good), std::vector<float>(9, 0));
      EXPECT_EQ(floats(spoiled), std::vector<float>(16403, 0));
    }
  }
}

TEST_P(GradientCheck, ClipsInPlaceIfAsked) {
  std::vector<Tensor> memory;
  const std::vector<TensorView> gradients = many_gradients(ctx(), memory);
  const StepCheck::Values plain = StepCheck(ctx(), gradients, {.clip = 100}).read(ctx());
  ASSERT_LT(plain.factor, 0.5f);
  std::vector<std::vector<float>> expected;
  for (int i = 0; i < std::ssize(memory); ++i) {
    std::vector<float> values = floats(memory[i]);
    for (std::int64_t k = 0; k < gradients[i].elements(); ++k) {
      values[k + i % 2] *= plain.factor;
    }
    expected.push_back(floats(tensor(values, memory[i].dtype(), memory[i].shape())));
  }

  const auto applied = StepCheck(ctx(), gradients, {.clip = 100, .apply = true}).read(ctx());
  EXPECT_EQ(applied.norm, plain.norm);
  EXPECT_EQ(applied.factor, 1);
  for (std::size_t i = 0; i < memory.size(); ++i) {
    EXPECT_TRUE(is_identical(floats(memory[i]), expected[i])) << "tensor " << i;
  }
}

TEST_P(GradientCheck, RefusesAndChangesNothing) {
  const Tensor good = random(DType::f32, {4, 4}, 1);
  const std::vector<float> before = floats(good);
  const auto call = [&](const TensorView& second, float clip) {
    const TensorView gradients[] = {good, second};
    return StepCheck(ctx(), gradients, {.clip = clip, .apply = true});
  };
  const Tensor other = random(DType::f32, {4, 4}, 2);
  EXPECT_REFUSED(call(other, -1), "StepCheck", "clip", "-1");
  EXPECT_REFUSED(call(other, NAN), "clip", "nan");
  EXPECT_REFUSED(call({}, 1), "gradients[1]", "none");
  EXPECT_REFUSED(call(other.reinterpret(DType::i32), 1), "gradients[1]", "i32");
  EXPECT_REFUSED(call(other.slice(1, 0, 2), 1), "gradients[1]", "contiguous");
  EXPECT_REFUSED(call(good.slice(0, 3, 4), 1), "gradients[1]", "overlaps gradients[0]");
  EXPECT_EQ(floats(good), before);
}

}  // namespace
}  // namespace amaxis::test
