// After its first step, a whole training step takes no new memory and never waits for the stream.

#include "support/device_test.h"
#include "support/heap_counter.h"
#include "support/scalings.h"
#include "support/small_trainer.h"

namespace amaxis::test {
namespace {

class SteadyState : public DeviceTest {};
AMAXIS_ON_EVERY_DEVICE(SteadyState);

TEST_P(SteadyState, StepsNeitherGrowThePoolNorSynchronize) {
  for (const Scaling scaling : kScalings) {
    SmallTrainer small(ctx(), scaling);
    small.run(1);
    const ContextStats before = ctx().stats();
    small.run(3);
    const ContextStats after = ctx().stats();
    EXPECT_GT(after.kernel_launches, before.kernel_launches);
    EXPECT_EQ(after.system_allocations, before.system_allocations);
    EXPECT_EQ(after.bytes_in_use, before.bytes_in_use);
    EXPECT_EQ(after.host_synchronizations, before.host_synchronizations);
  }
}

// On the CPU only: the CUDA driver and the emulator use the heap themselves.
TEST(SteadyStateOnCpu, StepsDoNotTouchTheHeap) {
  for (const Scaling scaling : kScalings) {
    const std::int64_t at_start = heap_allocations();
    Context ctx(Device::cpu());
    SmallTrainer small(ctx, scaling);
    small.run(1);
    const std::int64_t before = heap_allocations();
    small.run(3);
    EXPECT_EQ(heap_allocations(), before);
    EXPECT_GT(before, at_start) << "the counter is not connected";
  }
}

}  // namespace
}  // namespace amaxis::test
