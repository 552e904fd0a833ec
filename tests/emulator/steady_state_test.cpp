// A training step as the CUDA runtime sees it, whatever the context's own counters say.
#include "emulator_fixture.h"
#include "support/small_trainer.h"

namespace amaxis::emulator {
namespace {

using EmulatedSteadyState = EmulatorTest;

TEST_F(EmulatedSteadyState, StepsNeitherAllocateNorSynchronizeNorPlanAgain) {
  for (const Scaling scaling :
       {Scaling::none, Scaling::current, Scaling::delayed, Scaling::block}) {
    Context ctx(Device::cuda());
    test::SmallTrainer small(ctx, scaling);
    small.run(1);
    const Counters before = counters();
    small.run(3);
    const Counters after = counters();
    EXPECT_GT(after.launches, before.launches);
    EXPECT_EQ(after.allocations, before.allocations);
    EXPECT_EQ(after.host_synchronizations, before.host_synchronizations);
    EXPECT_EQ(after.heuristic_queries, before.heuristic_queries);
  }
}

}  // namespace
}  // namespace amaxis::emulator
