// What a profiler sees of a training step.
#include "emulator/ranges.h"

#include <algorithm>

#include "amaxis/core/internal/profile_range.h"
#include "emulator_fixture.h"
#include "optim_hooks/linear_loop.h"
#include "support/heap_counter.h"
#include "support/small_trainer.h"
#include "support/values.h"

namespace amaxis::emulator {
namespace {

using Names = std::vector<std::string>;

class EmulatedRanges : public EmulatorTest {
 protected:
  EmulatedRanges() { log_ranges(&log_); }
  ~EmulatedRanges() override {
    log_ranges(nullptr);
    EXPECT_EQ(open_ranges(), 0);
  }

  Context ctx_{Device::cuda()};
  Names log_;
};

TEST_F(EmulatedRanges, NameEachCallOfAStep) {
  test::LinearLoop loop(ctx_, Scaling::delayed);
  loop.step();
  loop.evaluate();
  EXPECT_EQ(log_, (Names{"up.forward", "up.backward", "StepHooks.before_step", "AdamW.step",
                         "StepHooks.after_step", "up.evaluate"}));

  log_.clear();
  Graph(ctx_, [&] { loop.layer.evaluate(ctx_, loop.x, loop.y); }).replay(ctx_);
  EXPECT_REFUSED(loop.layer.evaluate(ctx_, {}, loop.y), "x");
  EXPECT_EQ(log_, (Names{"Graph.capture", " up.evaluate", "Graph.replay", "up.evaluate"}));
}

TEST_F(EmulatedRanges, ALayerEnclosesItsLinears) {
  test::SmallTrainer(ctx_, Scaling::delayed).run(1);
  for (const std::string call : {".forward", ".backward"}) {
    for (const std::string name :
         {"blocks.0.kda", " blocks.0.kda.qkv", "blocks.1.attention", " blocks.1.attention.out",
          "blocks.2.mlp", " blocks.2.mlp.down"}) {
      EXPECT_EQ(std::ranges::count(log_, name + call), 2) << name + call;  // one a microbatch
    }
  }
}

TEST_F(EmulatedRanges, TheCpuHasNone) {
  Context cpu(Device::cpu());
  test::LinearLoop(cpu, Scaling::delayed).step();
  EXPECT_EQ(log_, Names{});
}

TEST_F(EmulatedRanges, ALongNameKeepsItsEndAndTakesNoHeap) {
  const std::string name = std::string(1000, 'a') + ".up";
  const ProfileRange logged(ctx_, name, "forward");
  EXPECT_TRUE(log_.at(0).ends_with("aaa.up.forward"));

  log_ranges(nullptr);
  const std::int64_t before = test::heap_allocations();
  const ProfileRange unlogged(ctx_, name, "forward");
  EXPECT_EQ(test::heap_allocations(), before);
  EXPECT_EQ(open_ranges(), 2);
}

}  // namespace
}  // namespace amaxis::emulator
