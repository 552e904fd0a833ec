#include "amaxis/core/graph.h"

#include <optional>
#include <stdexcept>

#include "amaxis/core/sequence_plan.h"
#include "support/device_test.h"

namespace amaxis::test {
namespace {

using Floats = std::vector<float>;

class GraphTest : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (IsSkipped()) return;
    x_ = tensor({1, 2}, DType::f32, {2});
    total_ = Tensor::zeros(ctx(), DType::f32, {2});
  }

  // total += x, through memory that is freed at once.
  void add() {
    const Tensor scratch(ctx(), DType::f32, {2});
    cast(ctx(), x_, scratch);
    cast(ctx(), scratch, accumulate(total_));
  }

  Tensor x_;
  Tensor total_;
};
AMAXIS_ON_EVERY_DEVICE(GraphTest);

TEST_P(GraphTest, RunsAtEachReplayAndCountsItsKernelsThen) {
  std::vector<std::string> heard;
  ctx().observe_kernels([&](std::string_view name) { heard.emplace_back(name); });
  const std::int64_t before = ctx().stats().kernel_launches;
  Graph graph(ctx(), [&] { add(); });
  EXPECT_EQ(floats(total_), (Floats{0, 0}));
  EXPECT_EQ(ctx().stats().kernel_launches, before);
  EXPECT_TRUE(heard.empty());

  graph.replay(ctx());
  copy(ctx(), tensor({10, 20}, DType::f32, {2}), x_);
  Graph moved = std::move(graph);
  moved.replay(ctx());
  EXPECT_EQ(floats(total_), (Floats{11, 22}));
  EXPECT_EQ(ctx().stats().kernel_launches, before + 4);
  EXPECT_EQ(heard.size(), 4u);
  ctx().observe_kernels({});
}

TEST_P(GraphTest, LaterTensorsNeverTakeItsMemoryUntilItIsGone) {
  const std::int64_t before = ctx().stats().bytes_in_use;
  {
    Graph graph(ctx(), [&] {
      add();
      add();
    });
    // The second call reuses the first one's scratch.
    EXPECT_EQ(ctx().stats().bytes_in_use - before, ctx().device().is_cuda() ? 8 : 0);
    const Tensor later = tensor({7, 7}, DType::f32, {2});
    ctx().release_cached_memory();
    graph.replay(ctx());
    EXPECT_EQ(floats(later), (Floats{7, 7}));
    EXPECT_EQ(floats(total_), (Floats{2, 4}));
  }
  EXPECT_EQ(ctx().stats().bytes_in_use, before);
}

TEST_P(GraphTest, RefusesAnEmptyFunctionAndAnotherContext) {
  EXPECT_REFUSED(Graph(ctx(), {}), "Graph", "function");
  Graph graph(ctx(), [&] { add(); });
  EXPECT_REFUSED(graph.replay(*make_context()), "ctx", "captured");
}

// What only a real capture does.
class CaptureTest : public GraphTest {};
INSTANTIATE_TEST_SUITE_P(, CaptureTest, ::testing::Values("cuda"),
                         [](const auto& instance) { return instance.param; });

TEST_P(CaptureTest, AnExceptionLeavesTheContextAsItWas) {
  const ContextStats before = ctx().stats();
  const auto fails = [&] {
    add();
    throw std::logic_error("the loop's own");
  };
  EXPECT_THROW(Graph(ctx(), fails), std::logic_error);
  EXPECT_EQ(ctx().stats().bytes_in_use, before.bytes_in_use);
  EXPECT_EQ(ctx().stats().kernel_launches, before.kernel_launches);
  add();
  EXPECT_EQ(floats(total_), (Floats{1, 2}));
}

TEST_P(CaptureTest, CallsThatWaitAreRefusedByNameAndSpoilNothing) {
  Transfer transfer(ctx(), DType::f32, {2});
  SequencePlan plan = SequencePlan::uniform(ctx(), 1, 2);
  Graph other(ctx(), [&] { add(); });
  Graph graph(ctx(), [&] {
    EXPECT_REFUSED(ctx().synchronize(), "synchronize", "captured");
    EXPECT_REFUSED(ctx().release_cached_memory(), "release_cached_memory", "captured");
    EXPECT_REFUSED(floats(x_), "copy", "captured");
    EXPECT_REFUSED(transfer.upload(ctx(), x_), "Transfer::upload", "captured");
    EXPECT_REFUSED(transfer.download(ctx(), x_), "Transfer::download", "captured");
    EXPECT_REFUSED(transfer.host(), "Transfer::host", "captured");
    EXPECT_REFUSED(transfer.ready(), "Transfer::ready", "captured");
    EXPECT_REFUSED(Transfer(ctx(), DType::f32, {1}), "Transfer", "captured");
    EXPECT_REFUSED(plan.update(ctx(), plan.offsets()), "SequencePlan::update", "captured");
    EXPECT_REFUSED(other.replay(ctx()), "Graph::replay", "captured");
    EXPECT_REFUSED(Graph(ctx(), [] {}), "nest");
    EXPECT_REFUSED(Tensor(ctx(), DType::u8, {std::int64_t{1} << 50}), "out of memory");
    add();
  });
  graph.replay(ctx());
  EXPECT_EQ(floats(total_), (Floats{1, 2}));
}

TEST_P(CaptureTest, ATensorMayPassFromOneGraphToTheNextAndOutliveThem) {
  const std::int64_t before = ctx().stats().bytes_in_use;
  Tensor passed;
  Tensor result;
  std::optional<Graph> first(std::in_place, ctx(), [&] {
    passed = Tensor(ctx(), DType::f32, {2});
    cast(ctx(), x_, passed);
  });
  std::optional<Graph> second(std::in_place, ctx(), [&] {
    cast(ctx(), passed, accumulate(total_));
    passed = {};
    result = Tensor::zeros(ctx(), DType::f32, {2});
  });
  first->replay(ctx());
  first.reset();
  const Tensor later = tensor({7, 7}, DType::f32, {2});
  second->replay(ctx());
  second->replay(ctx());
  second.reset();
  EXPECT_EQ(floats(total_), (Floats{2, 4}));
  EXPECT_EQ(floats(result), (Floats{0, 0}));
  EXPECT_EQ(ctx().stats().bytes_in_use, before + later.bytes() + result.bytes());
}

// Lends memory of another context's pool, and counts what is out.
class CountingAllocator final : public Allocator {
 public:
  explicit CountingAllocator(Context& source) : arena_(source, DType::u8, {16, 256}) {}
  void* allocate(std::size_t /*bytes*/) override {
    ++out;
    return arena_.select(0, next_++).data();
  }
  void deallocate(void* /*data*/, std::size_t /*bytes*/) noexcept override { --out; }

  int out = 0;

 private:
  Tensor arena_;
  int next_ = 0;
};

TEST_P(CaptureTest, ALoopsAllocatorGetsItsMemoryBackWithTheGraph) {
  const auto allocator = std::make_shared<CountingAllocator>(ctx());
  const auto own = make_context({.allocator = allocator});
  {
    const Graph graph(*own, [&] { Tensor::zeros(*own, DType::f32, {2}); });
    EXPECT_EQ(allocator->out, 1);
  }
  EXPECT_EQ(allocator->out, 0);
}

TEST_P(CaptureTest, TheLegacyStreamIsRefused) {
  const auto legacy = make_context({.stream = nullptr});
  EXPECT_REFUSED(Graph(*legacy, [] {}), "legacy default stream");
}

}  // namespace
}  // namespace amaxis::test
