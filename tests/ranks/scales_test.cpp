// Scaling state and the step check over ranks.

#include <cmath>

#include "ranks/rank_test.h"

namespace amaxis::test {
namespace {

class RankScales : public RankTest {
 protected:
  void train(LinearRig& rig, float amax) {
    rig.train(filled({2, LinearRig::kIn}, amax), filled({2, LinearRig::kOut}, amax));
  }
  // Sets up hooks for layers of these names. The last has `last_recipe`.
  void set_up(const std::vector<std::string>& names, const StepHooksOptions& options,
              const LayerRecipe& last_recipe = kDelayed) {
    const Tensor weight = random({4, 4}, 1);
    std::vector<std::unique_ptr<Linear>> owned;
    std::vector<Layer*> layers;
    for (const std::string& name : names) {
      const LayerRecipe& recipe = &name == &names.back() ? last_recipe : kDelayed;
      layers.push_back(
          owned.emplace_back(std::make_unique<Linear>(ctx(), recipe, name, weight)).get());
    }
    StepHooks(ctx(), layers, options).after_step(ctx());
  }
};
AMAXIS_ON_EVERY_TRANSPORT(RankScales);

TEST_P(RankScales, RanksThatSee1And100AllGetTheScaleFor100ThroughGroupsInTurn) {
  LinearRig rig(ctx(), kDelayed);
  LinearRig alone(ctx(), kDelayed);
  StepHooks hooks(ctx(), {&rig.linear}, {.amax_groups = {group(rank() / 2), group(rank() % 2)}});
  train(rig, rank() == 3 ? 100.0f : 1.0f);
  hooks.after_step(ctx());
  train(alone, 100.0f);
  alone.hooks.after_step(ctx());
  EXPECT_EQ(rig.state().scales[0], 100.0f / 448);
  EXPECT_EQ(rig.state(), alone.state());
}

TEST_P(RankScales, ARankMaySkipALayerAndListItsLayersInAnotherOrder) {
  LinearRig rig(ctx(), kDelayed);
  Linear idle(ctx(), kDelayed, "idle", rig.weight);
  const auto layers = rank() == 1 ? std::vector<Layer*>{&idle, &rig.linear}
                                  : std::vector<Layer*>{&rig.linear, &idle};
  StepHooks hooks(ctx(), layers, {.amax_groups = {group()}});
  if (rank() == 0) train(rig, 7.0f);
  hooks.after_step(ctx());
  EXPECT_EQ(rig.state().scales[0], 7.0f / 448);
  EXPECT_EQ(idle.scaling().read(ctx()).history, initial_snapshot(kDelayed).history);
}

TEST_P(RankScales, OneRanksNanMarksTheStepInvalidOnAll) {
  LinearRig rig(ctx(), kDelayed);
  StepHooks hooks(ctx(), {&rig.linear}, {.amax_groups = {group()}});
  train(rig, rank() == 2 ? NAN : 5.0f);
  hooks.after_step(ctx());
  EXPECT_EQ(rig.state().history[1], 1.0f);
  EXPECT_FALSE(rig.state().primed[0]);
}

// Only the last rank differs, and rank 0 shares no group with it.
TEST_P(RankScales, OtherLayersOrRecipesAreRefusedOnEveryRank) {
  using Names = std::vector<std::string>;
  const StepHooksOptions grid{.amax_groups = {group(rank() / 2), group(rank() % 2)}};
  const bool odd = rank() == 3;
  const Names usual = {"up", "down"};
  EXPECT_REFUSED(set_up(odd ? Names{"up"} : usual, grid), "different layers, 1 to 2",
                 odd ? "lacks" : "'down'");
  EXPECT_REFUSED(set_up(odd ? Names{} : usual, grid), "0 to 2");
  EXPECT_REFUSED(set_up(odd ? Names{"up", "dawn"} : usual, grid), odd ? "'dawn'" : "'down'");
  EXPECT_REFUSED(set_up(usual, grid, odd ? kBlock : kDelayed), "different recipes for 'down'");
  EXPECT_REFUSED(set_up(odd ? Names{"up", "up"} : usual, grid), odd ? "two named" : "another rank");
  EXPECT_NO_THROW(set_up(usual, grid));
}

TEST_P(RankScales, PipelineStagesKeepToTheirOwnGroups) {
  const int stage = rank() / 2;
  LinearRig rig(ctx(), stage == 0 ? kDelayed : kCurrent);
  StepHooks hooks(ctx(), {&rig.linear}, {.amax_groups = {group(stage)}});
  train(rig, 1.0f + rank());
  hooks.after_step(ctx());
  EXPECT_EQ(rig.state().history[0], stage == 0 ? 2.0f : 4.0f);
}

TEST_P(RankScales, TheNormCountsShardsOfAllRanksAndReplicatedGradientsOnce) {
  const RankGroup all = group();
  for (const float unit : {1.0f, 1e-30f, 1e-13f, 1e12f, 1e30f}) {
    const Tensor shard = filled({4}, unit * rank());  // 4 * (0 + 1 + 4 + 9) = 56
    const Tensor of_stage = filled({1}, unit * 2);    // two stages of two ranks: 2 * 4 = 8
    const TensorView gradients[] = {of_stage, shard};
    const std::span elsewhere(gradients, rank() % 2);
    const StepCheck check(ctx(), gradients,
                          {.clip = 2 * unit, .group = all, .counted_elsewhere = elsewhere});
    const StepCheck::Values values = check.read(ctx());
    EXPECT_FLOAT_EQ(values.norm, 8 * unit);
    EXPECT_FLOAT_EQ(values.factor, 0.25f);
    EXPECT_FALSE(values.skip);
  }
}

TEST_P(RankScales, OneRanksOverflowSkipsTheStepOnAll) {
  const RankGroup all = group();
  for (const float bad : {NAN, INFINITY}) {
    const Tensor shard = filled({3}, rank() == 1 ? bad : 1.0f);
    const std::span<const TensorView> gradients(static_cast<const TensorView*>(&shard),
                                                rank() == 2 ? 0 : 1);
    EXPECT_TRUE(StepCheck(ctx(), gradients, {.group = all}).read(ctx()).skip);
    EXPECT_TRUE(StepCheck(ctx(), gradients, {.group = all, .counted_elsewhere = gradients})
                    .read(ctx())
                    .skip);
  }
}

}  // namespace
}  // namespace amaxis::test
