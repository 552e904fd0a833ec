// Weights that are whole only while their layer runs, in floats or as gathered codes.

#include <algorithm>

#include "amaxis/layers/mlp.h"
#include "amaxis/layers/moe.h"
#include "layers/linear_fixture.h"

namespace amaxis::test {
namespace {
namespace sharded_weights {

constexpr std::int64_t kTokens = 12;

class ShardedWeights : public DeviceTest {
 protected:
  Tensor input(std::uint32_t step) {
    return random(DType::bf16, {kTokens, LinearRig::kIn}, step, 1.0f + step);
  }
  Tensor upstream(std::uint32_t step) {
    return random(DType::bf16, {kTokens, LinearRig::kOut}, 50 + step);
  }

  // As an optimizer would, so that the amax outgrows a delayed scale.
  void grow(const TensorView& weight, std::uint32_t step) {
    cast(ctx(), random(DType::f32, weight.shape(), 70 + step, 0.1f), accumulate(weight));
  }

  // What two ranks with uneven shards would gather.
  Tensor gathered(Linear& linear, const TensorView& weight) {
    float largest = 0;
    for (const float value : floats(weight)) {
      largest = std::max(largest, std::abs(value));
    }
    const Tensor amax = tensor({largest}, DType::f32, {1});
    Tensor codes(ctx(), linear.scaling().recipe().formats.weight, weight.shape());
    for (const auto& [begin, end] :
         {std::pair<std::int64_t, std::int64_t>{0, 7}, {7, weight.size(0)}}) {
      linear.cast_shard(ctx(), weight.slice(0, begin, end), amax, codes.slice(0, begin, end));
    }
    return codes;
  }
};
AMAXIS_ON_EVERY_DEVICE(ShardedWeights);

TEST_P(ShardedWeights, ReleasingBetweenThePassesChangesNothing) {
  for (const LayerRecipe& recipe : kEveryScaling) {
    SCOPED_TRACE(to_string(recipe.scaling));
    LinearRig whole(ctx(), recipe);
    LinearRig sharded(ctx(), recipe);
    for (std::uint32_t step = 0; step < 2; ++step) {
      const Tensor y = poisoned(DType::bf16, {kTokens, LinearRig::kOut});
      sharded.linear.rebind(ctx(), whole.weight, whole.bias);
      const Linear::Saved saved = sharded.linear.forward(ctx(), input(step), y);
      sharded.linear.release_weights();
      EXPECT_REFUSED(sharded.backward(saved, y, upstream(step)), "mlp.up", "released");
      sharded.linear.rebind(ctx(), whole.weight, whole.bias);
      EXPECT_EQ(sharded.backward(saved, y, upstream(step)),
                whole.train(input(step), upstream(step)));
      sharded.linear.release_weights();
      grow(whole.weight, step);
      whole.hooks.after_step(ctx());
      const std::int64_t in_use = ctx().stats().bytes_in_use;
      sharded.hooks.after_step(ctx());
      EXPECT_EQ(ctx().stats().bytes_in_use, in_use);
    }
    EXPECT_EQ(sharded.state(), whole.state());
    EXPECT_REFUSED(sharded.evaluate(input(0)), "released");
  }
}

TEST_P(ShardedWeights, GatheredCodesGiveTheWholeWeightsResultsAndState) {
  const LayerRecipe rounded{
      .formats = {.weight = DType::e5m2}, .margin = 1, .power_of_two_scale = true};
  for (const LayerRecipe& recipe : {kCurrent, kDelayed, rounded}) {
    LinearRig whole(ctx(), recipe);
    LinearRig sharded(ctx(), recipe);
    for (std::uint32_t step = 0; step < 3; ++step) {
      EXPECT_FALSE(sharded.linear.has_cast_shard());
      const Tensor codes = gathered(sharded.linear, whole.weight);
      sharded.linear.rebind(ctx(), codes, whole.bias);
      EXPECT_EQ(sharded.train(input(step), upstream(step)),
                whole.train(input(step), upstream(step)));
      grow(whole.weight, step);
      whole.hooks.after_step(ctx());
      sharded.hooks.after_step(ctx());
      EXPECT_EQ(sharded.state(), whole.state());
      EXPECT_REFUSED(sharded.evaluate(input(0)), "cast_shard again");
    }
  }
}

TEST_P(ShardedWeights, CodesNeedOneScaleThatTheLayerKnows) {
  LinearRig rig(ctx(), kCurrent);
  const Tensor codes(ctx(), DType::e4m3, rig.weight.shape());
  EXPECT_REFUSED(rig.linear.rebind(ctx(), codes, rig.bias), "weight", "cast_shard");
  (void)gathered(rig.linear, rig.weight);
  EXPECT_REFUSED(rig.linear.rebind(ctx(), codes.reinterpret(DType::e5m2), rig.bias), "weight");
  LinearRig rowwise(ctx(), kRowwise);
  EXPECT_REFUSED(gathered(rowwise.linear, rowwise.weight), "current or delayed", "rowwise");
}

TEST_P(ShardedWeights, AnMlpTakesCodesAndNamesOfItsOwn) {
  const Tensor gate_up = random(DType::f32, {32, LinearRig::kIn}, 1);
  const Tensor down = random(DType::f32, {LinearRig::kOut, 16}, 2);
  Mlp mlp(ctx(), kDelayed, "mlp", {gate_up, down}, GateFunction::silu, {}, {".in", ".out"});
  EXPECT_EQ(mlp.linears()[1]->name(), "mlp.out");
  const auto result = [&] {
    const Tensor y = poisoned(DType::bf16, {kTokens, LinearRig::kOut});
    mlp.evaluate(ctx(), input(0), y);
    return floats(y);
  };
  const std::vector<float> expected = result();
  const Tensor codes = gathered(*mlp.linears()[0], gate_up);
  mlp.rebind(ctx(), {codes, down});
  EXPECT_TRUE(is_identical(result(), expected));
}

TEST_P(ShardedWeights, ExpertsFreeTheirCastsAndRefuseBeforeAnyKernel) {
  const Tensor router = random(DType::f32, {4, LinearRig::kIn}, 1);
  const Tensor gate_up = random(DType::f32, {4, 32, LinearRig::kIn}, 2);
  const Tensor down = random(DType::f32, {4, LinearRig::kIn, 16}, 3);
  Moe moe(ctx(), kDelayed, "moe", {router, gate_up, down});
  const Tensor x = input(0);
  const Tensor y = poisoned(DType::bf16, x.shape());
  moe.evaluate(ctx(), x, y);
  const std::vector<float> expected = floats(y);

  const ContextStats before = ctx().stats();
  moe.release_weights();
  EXPECT_LE(ctx().stats().bytes_in_use, before.bytes_in_use - gate_up.elements() - down.elements());
  EXPECT_REFUSED(moe.evaluate(ctx(), x, y), "moe", "released");
  EXPECT_EQ(ctx().stats().kernel_launches, before.kernel_launches);
  moe.rebind(ctx(), {router, gate_up, down});
  moe.evaluate(ctx(), x, y);
  EXPECT_TRUE(is_identical(floats(y), expected));
}

}  // namespace sharded_weights
}  // namespace
}  // namespace amaxis::test
