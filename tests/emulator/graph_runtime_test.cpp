// Graphs as the CUDA runtime sees them: the trainer's, and those that a loop captures itself.
#include "amaxis/core/graph.h"
#include "emulator_fixture.h"
#include "optim_hooks/linear_loop.h"
#include "support/small_trainer.h"
#include "support/values.h"

namespace amaxis::emulator {
namespace {

class EmulatedGraph : public EmulatorTest {
 protected:
  cudaStream_t stream() const { return static_cast<cudaStream_t>(ctx_.stream()); }

  cudaGraphExec_t capture(const std::function<void()>& work) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    EXPECT_EQ(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeGlobal), cudaSuccess);
    work();
    EXPECT_EQ(cudaStreamEndCapture(stream(), &graph), cudaSuccess);
    EXPECT_EQ(cudaGraphInstantiate(&executable, graph, 0), cudaSuccess);
    cudaGraphDestroy(graph);
    return executable;
  }

  Context ctx_{Device::cuda()};
};

TEST_F(EmulatedGraph, ATrainersStepIsOneLaunchOfThePlainStepsKernels) {
  test::SmallTrainer small(ctx_, Scaling::delayed);
  small.run(1);
  const Counters start = counters();
  const ContextStats start_stats = ctx_.stats();
  small.run(1);
  const std::int64_t kernels = counters().launches - start.launches;
  const std::int64_t counted = ctx_.stats().kernel_launches - start_stats.kernel_launches;

  small.flags.graph = true;
  small.run(1);
  const Counters before = counters();
  small.run(1);
  EXPECT_EQ(counters().graph_launches, start.graph_launches + 2);
  EXPECT_EQ(counters().launches, start.launches + 3 * kernels);
  EXPECT_EQ(ctx_.stats().kernel_launches, start_stats.kernel_launches + 3 * counted);
  EXPECT_EQ(counters().allocations, before.allocations);
  EXPECT_EQ(counters().host_synchronizations, start.host_synchronizations);
}

TEST_F(EmulatedGraph, ATrainerHoldsAGraphsMemoryOnlyWhileItReplays) {
  for (const int health_every : {0, 1}) {
    tools::TrainFlags flags = test::SmallTrainer::small_flags();
    flags.model.blocks = {"attention"};
    flags.graph = true;
    flags.health_every = health_every;
    const tools::Corpus corpus("", flags.length);
    tools::Trainer trainer(ctx_, flags, tools::default_recipe(), corpus);
    trainer.step();
    const std::int64_t plain = ctx_.stats().bytes_in_use;
    trainer.step();
    EXPECT_EQ(ctx_.stats().bytes_in_use > plain, health_every == 0);
    trainer.release_graph();
    EXPECT_EQ(ctx_.stats().bytes_in_use, plain);
  }
}

TEST_F(EmulatedGraph, AStreamTellsWhetherItIsBeingCaptured) {
  EXPECT_FALSE(is_stream_captured(stream()));
  cudaGraphExecDestroy(capture([&] {
    EXPECT_TRUE(is_stream_captured(stream()));
    EXPECT_FALSE(is_stream_captured(nullptr));
  }));
}

TEST_F(EmulatedGraph, ALoopsOwnCaptureReplaysAndKeepsItsMemory) {
  test::LinearLoop plain(ctx_, Scaling::delayed);
  test::LinearLoop loop(ctx_, Scaling::delayed);
  plain.step();
  loop.step();
  ctx_.release_cached_memory();
  const std::int64_t in_use = ctx_.stats().bytes_in_use;
  cudaGraphExec_t executable = capture([&] { loop.step(); });
  for (int step = 1; step < 4; ++step) {
    plain.feed(step, 2);
    loop.feed(step, 2);
    plain.step();
    ctx_.release_cached_memory();
    ASSERT_EQ(cudaGraphLaunch(executable, stream()), cudaSuccess);
    EXPECT_EQ(loop.evaluate(), plain.evaluate());
  }
  EXPECT_EQ(loop.state(), plain.state());
  EXPECT_GT(ctx_.stats().bytes_in_use, in_use);
  cudaGraphExecDestroy(executable);
  ctx_.release_cached_memory();
  EXPECT_EQ(ctx_.stats().bytes_in_use, in_use);
}

TEST_F(EmulatedGraph, ALoopsOwnCaptureStaysRightAfterALoadOfUnprimedState) {
  test::LinearLoop plain(ctx_, Scaling::delayed);
  test::LinearLoop loop(ctx_, Scaling::delayed);
  TensorFile unprimed;
  plain.hooks.save(ctx_, unprimed);
  plain.step();
  loop.step();
  cudaGraphExec_t executable = capture([&] { loop.step(); });
  for (test::LinearLoop* each : {&plain, &loop}) {
    each->hooks.load(ctx_, unprimed);
    each->layer.refresh_weight(ctx_);
  }
  plain.step();
  ASSERT_EQ(cudaGraphLaunch(executable, stream()), cudaSuccess);
  EXPECT_EQ(loop.state(), plain.state());
  cudaGraphExecDestroy(executable);
}

TEST_F(EmulatedGraph, PrimedStepsAndReplaysWaitForNoEvent) {
  test::LinearLoop loop(ctx_, Scaling::delayed);
  const std::int64_t at_start = counters().event_waits;
  loop.step();
  loop.step();
  EXPECT_EQ(counters().event_waits, at_start);
  Graph graph(ctx_, [&] { loop.step(); }, {.rely_on_priming = true});
  const Counters before = counters();
  graph.replay(ctx_);
  EXPECT_EQ(counters().event_waits, before.event_waits);
  EXPECT_EQ(counters().host_synchronizations, before.host_synchronizations);
}

TEST_F(EmulatedGraph, ALoopsOwnCaptureRefusesWaitsAndHealth) {
  test::LinearLoop loop(ctx_, Scaling::delayed);
  loop.hooks.measure_health(ctx_, 5);
  cudaGraphExecDestroy(capture([&] {
    EXPECT_REFUSED(ctx_.synchronize(), "waits for the device");
    EXPECT_REFUSED(loop.hooks.after_step(ctx_), "measure_health", "amaxis::Graph");
  }));
}

TEST_F(EmulatedGraph, ALoopsOwnCaptureKeepsWhatIsFreedAfterItsFirstWork) {
  const RankGroup group([&](Context&, const TensorView& values, Reduction) {
    cudaMemsetAsync(values.data(), 0, values.bytes(), stream());
  });
  Tensor x;
  const Tensor y(ctx_, DType::f32, {1});
  const std::pair<std::function<void()>, float> works_and_results[] = {
      {[&] { copy(ctx_, x, y); }, 3},
      {[&] { cast(ctx_, x, y); }, 3},
      {[&] { zero(ctx_, x); }, 0},
      {[&] { group.all_reduce(ctx_, x, Reduction::sum); }, 0}};
  for (const auto& [work, result] : works_and_results) {
    x = from_floats(ctx_, std::vector{3.0f}, DType::f32, {1});
    zero(ctx_, y);
    cudaGraphExec_t executable = capture([&] {
      work();
      x = {};
    });
    const Tensor later = from_floats(ctx_, std::vector{7.0f}, DType::f32, {1});
    ASSERT_EQ(cudaGraphLaunch(executable, stream()), cudaSuccess);
    EXPECT_EQ(to_floats(ctx_, y), std::vector{result});
    EXPECT_EQ(to_floats(ctx_, later), std::vector{7.0f});
    cudaGraphExecDestroy(executable);
    ctx_.release_cached_memory();
  }
}

TEST_F(EmulatedGraph, OutOfMemoryInACaptureNamesTheRemedyAndKeepsTheCache) {
  const std::int64_t available = ctx_.available_memory();
  const auto take = [&](std::int64_t tenths) {
    const Tensor tensor(ctx_, DType::u8, {available / 10 * tenths});
  };
  take(4);
  EXPECT_REFUSED(Graph(ctx_, [&] { take(7); }), "out of memory", "release_cached_memory()");
  EXPECT_EQ(ctx_.available_memory(), available);
  cudaGraphExecDestroy(
      capture([&] { EXPECT_REFUSED(take(7), "out of memory", "release_cached_memory()"); }));
  EXPECT_EQ(ctx_.available_memory(), available);
  ctx_.release_cached_memory();
  EXPECT_NO_THROW(Graph(ctx_, [&] { take(7); }));
}

class CudaAllocator final : public Allocator {
 public:
  void* allocate(std::size_t bytes) override {
    void* data = nullptr;
    cudaMalloc(&data, bytes);
    return data;
  }
  void deallocate(void* data, std::size_t /*bytes*/) noexcept override { cudaFree(data); }
};

TEST_F(EmulatedGraph, EarlierDownloadsCanBeReadDuringALoopsOwnCapture) {
  Context lent(Device::cuda(),
               {.stream = stream(), .allocator = std::make_shared<CudaAllocator>()});
  for (Context* ctx : {&ctx_, &lent}) {
    test::LinearLoop loop(*ctx, Scaling::delayed);
    loop.hooks.measure_health(*ctx, 1);
    loop.step();
    const Tensor x = from_floats(*ctx, std::vector{3.0f}, DType::f32, {1});
    Transfer transfer(*ctx, DType::f32, {1});
    transfer.download(*ctx, x);
    cudaGraphExecDestroy(capture([&] {
      EXPECT_EQ(*transfer.host().data<float>(), 3);
      zero(*ctx, x);
      EXPECT_TRUE(transfer.ready());
      EXPECT_TRUE(loop.hooks.poll_health());
      EXPECT_REFUSED(transfer.upload(*ctx, x), "Transfer::upload", "captured");
    }));
  }
}

TEST_F(EmulatedGraph, TransfersAndPlansMayBeDestroyedDuringACapture) {
  const std::int64_t live = counters().live_allocations;
  for (const bool loops_own : {false, true}) {
    std::optional<Transfer> transfer(std::in_place, ctx_, DType::f32, Shape{1});
    std::optional<SequencePlan> plan = SequencePlan::uniform(ctx_, 1, 8);
    const std::int64_t with_both = counters().live_allocations;
    const auto destroy = [&] {
      transfer.reset();
      plan.reset();
      EXPECT_EQ(counters().live_allocations, with_both) << "freeing waits for the device";
    };
    if (loops_own) {
      cudaGraphExecDestroy(capture(destroy));
    } else {
      EXPECT_NO_THROW(Graph(ctx_, destroy));
    }
    ctx_.release_cached_memory();
    EXPECT_EQ(counters().live_allocations, live);
  }
}

TEST_F(EmulatedGraph, TransfersThatComeAndGoDoNotPileUp) {
  const std::int64_t live = counters().live_allocations;
  for (int i = 0; i < 3; ++i) {
    const Transfer transfer(ctx_, DType::f32, {1});
    EXPECT_EQ(counters().live_allocations, live + 1);
  }
}

TEST_F(EmulatedGraph, NothingAsksAboutAStreamThatTheLoopHasDestroyed) {
  cudaStream_t own = nullptr;
  cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking);
  cudaSetDevice(1);
  {
    Context ctx(Device::cuda(), {.stream = own});
    const Tensor tensor(ctx, DType::f32, {1});
    Transfer transfer(ctx, DType::f32, {1});
    const Graph graph(ctx, [&] { Tensor::zeros(ctx, DType::f32, {1}); });
    cudaStreamDestroy(own);
    transfer.host();
  }
  EXPECT_TRUE(refused_for("only device 0")) << "a later call was refused";
}

TEST_F(EmulatedGraph, ARawCallThatSpoilsTheCaptureLeavesTheContextUsable) {
  EXPECT_REFUSED(Graph(ctx_, [] { cudaDeviceSynchronize(); }), "cannot be captured");
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  EXPECT_EQ(to_floats(ctx_, Tensor::zeros(ctx_, DType::f32, {1})), std::vector{0.0f});
}

}  // namespace
}  // namespace amaxis::emulator
