// What needs no second process. The tests on real ranks are in tests/ranks.

#include "amaxis/core/error.h"
#include "layers/linear_fixture.h"

namespace amaxis::test {
namespace {

class RankGroups : public LinearTest {};
AMAXIS_ON_EVERY_DEVICE(RankGroups);

TEST_P(RankGroups, AStepMakesOneCollectiveForEachGroupInTurn) {
  LinearRig rig(ctx(), kDelayed);
  Linear other(ctx(), kBlock, "other", rig.weight);
  std::string calls;
  const auto group = [&](char name) {
    return RankGroup([&calls, name](Context&, const TensorView& values, Reduction reduction) {
      EXPECT_EQ(reduction, Reduction::max);
      calls += name + std::to_string(values.elements());
    });
  };
  StepHooks hooks(ctx(), {&rig.linear, &other}, {.amax_groups = {group('t'), {}, group('d')}});
  calls.clear();
  const std::int64_t waits = ctx().stats().host_synchronizations;
  hooks.after_step(ctx());
  EXPECT_EQ(calls, "t18d18");
  EXPECT_EQ(ctx().stats().host_synchronizations, waits);
}

TEST_P(RankGroups, AFailedCollectiveChangesNoState) {
  LinearRig rig(ctx(), kDelayed);
  bool broken = false;
  const RankGroup group([&](Context& context, const TensorView& values, Reduction) {
    if (!broken) return;
    zero(context, values);
    throw Error("link down");
  });
  StepHooks hooks(ctx(), {&rig.linear}, {.amax_groups = {group}});
  rig.train(inputs(4, 1), gradients(4, 1));
  const ScalingSnapshot before = rig.state();
  broken = true;
  EXPECT_REFUSED(hooks.after_step(ctx()), "link down");
  EXPECT_EQ(rig.state(), before);
}

TEST_P(RankGroups, BadArgumentsAreNamed) {
  const Tensor dy = gradients(4, 1);
  const Tensor stranger = gradients(4, 1);
  EXPECT_REFUSED(RankGroup(RankGroup::AllReduce()), "empty");
  EXPECT_REFUSED(RankGroup::nccl(nullptr), RankGroup::has_nccl() ? "null" : "without NCCL");
  EXPECT_REFUSED(RankGroup::mpi(0), RankGroup::has_mpi() ? "RankGroup::mpi" : "without MPI");
  EXPECT_REFUSED(RankGroup().all_reduce(ctx(), dy, Reduction::sum), "values", "f32");
  const TensorView gradient_list[] = {dy};
  const TensorView others[] = {stranger};
  EXPECT_REFUSED(StepCheck(ctx(), gradient_list, {.counted_elsewhere = others}),
                 "counted_elsewhere");
}

}  // namespace
}  // namespace amaxis::test
