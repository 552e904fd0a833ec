#include <cmath>

#include "amaxis/core/internal/codec.h"
#include "amaxis/core/sequence_plan.h"
#include "support/device_test.h"

namespace amaxis::test {
namespace {

class Core : public DeviceTest {};
AMAXIS_ON_EVERY_DEVICE(Core);

TEST_P(Core, ThePoolReusesFreedMemory) {
  const void* first = Tensor(ctx(), DType::f32, {1000}).data();
  const ContextStats before = ctx().stats();
  const Tensor second(ctx(), DType::bf16, {1999});
  EXPECT_EQ(second.data(), first);
  EXPECT_EQ(ctx().stats().system_allocations, before.system_allocations);
  EXPECT_EQ(ctx().stats().bytes_in_use, before.bytes_in_use + second.bytes());
}

TEST_P(Core, ASizeTooLargeForMemoryIsAnErrorAndTheContextGoesOn) {
  EXPECT_REFUSED(Tensor(ctx(), DType::f32, {1LL << 42}), "out of memory", "MiB");
  EXPECT_REFUSED(Tensor(ctx(), DType::f32, {1LL << 40, 1LL << 40}), "too large");
  EXPECT_EQ(floats(Tensor::zeros(ctx(), DType::f32, {2})), (std::vector<float>{0, 0}));
}

TEST_P(Core, SmallerBatchesReuseTheBlocksOfALargerOne) {
  const std::int64_t before = ctx().stats().system_allocations;
  for (std::int64_t tokens = 4096; tokens >= 1024; tokens -= 100) {
    const Tensor x(ctx(), DType::bf16, {tokens, 64});
    const Tensor y(ctx(), DType::bf16, {tokens, 64});
  }
  EXPECT_EQ(ctx().stats().system_allocations, before + 2);
}

TEST_P(Core, ATensorMayOutliveItsContext) {
  auto other = make_context();
  const Tensor survivor = from_floats(*other, std::vector<float>{3}, DType::f32, {1});
  other.reset();
  EXPECT_EQ(floats(survivor)[0], 3);
}

// Lends memory from another context.
class Lender final : public Allocator {
 public:
  explicit Lender(Context& source) : source_(source) {}
  void* allocate(std::size_t bytes) override {
    lent_bytes += bytes;
    return blocks_.emplace_back(source_, DType::u8, Shape{std::int64_t(bytes)}).data();
  }
  void deallocate(void* /*data*/, std::size_t bytes) noexcept override { lent_bytes -= bytes; }

  std::size_t lent_bytes = 0;

 private:
  Context& source_;
  std::vector<Tensor> blocks_;
};

TEST_P(Core, ALoopsOwnAllocatorReplacesThePool) {
  const auto lender = std::make_shared<Lender>(ctx());
  const auto borrower = make_context({.allocator = lender});
  const std::size_t before = lender->lent_bytes;
  {
    const Tensor tensor(*borrower, DType::f32, {100});
    EXPECT_EQ(lender->lent_bytes, before + 400);
  }
  EXPECT_EQ(lender->lent_bytes, before);
  EXPECT_EQ(borrower->stats().system_allocations, 0);
}

TEST_P(Core, CastRoundsEveryBoundaryAsTheScalarCodecDoes) {
  // Each 16-bit value, the point midway to the next, and that point's FP32 neighbours.
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const auto decode = dtype == DType::f16 ? decode_f16 : decode_bf16;
    std::vector<float> values = {65519.0f, 65520.0f, 3.4e38f, 1e-45f};
    for (int code = 0; code < 0xFFFF; ++code) {
      const float middle = decode(code) / 2 + decode(code + 1) / 2;
      values.insert(values.end(), {decode(code), middle, std::nextafter(middle, INFINITY),
                                   std::nextafter(middle, -INFINITY)});
    }
    const Tensor wide = tensor(values, DType::f32, {std::ssize(values)});
    const Tensor narrow = poisoned(dtype, wide.shape());
    cast(ctx(), wide, narrow);
    const std::vector<float> expected = floats(tensor(values, dtype, wide.shape()));
    EXPECT_TRUE(is_identical(floats(narrow), expected));
    cast(ctx(), narrow, wide);
    EXPECT_TRUE(is_identical(floats(wide), expected));
  }
}

TEST_P(Core, CastAccumulatesIntoStridedRows) {
  const Tensor to = tensor({1, 2, 3, 4, 5, 6}, DType::bf16, {2, 3});
  cast(ctx(), tensor({10, 20, 30, 40}, DType::f32, {2, 2}), accumulate(to.slice(1, 1, 3)));
  EXPECT_EQ(floats(to), (std::vector<float>{1, 12, 23, 4, 35, 46}));
}

TEST_P(Core, TransfersDoNotSynchronize) {
  Transfer up(ctx(), DType::f32, {1});
  Transfer down(ctx(), DType::f32, {1});
  const Tensor on_device(ctx(), DType::f32, {1});
  const std::int64_t before = ctx().stats().host_synchronizations;
  *up.host().data<float>() = 7;
  up.upload(ctx(), on_device);
  down.download(ctx(), on_device);
  EXPECT_EQ(*down.host().data<float>(), 7);
  EXPECT_TRUE(down.ready());
  EXPECT_EQ(ctx().stats().host_synchronizations, before);
}

TEST_P(Core, APlanIsUpdatedInPlaceAndKeepsItsOffsetsWhenRefused) {
  using Offsets = std::vector<std::int64_t>;
  SequencePlan plan(ctx(), Offsets{0, 4}, /*capacity=*/3);
  const void* address = plan.device_offsets().data();
  plan.update(ctx(), Offsets{0, 0, 5});
  EXPECT_REFUSED(plan.update(ctx(), Offsets{0, 3, 2}), "offsets", "fall");
  EXPECT_REFUSED(plan.update(ctx(), Offsets{1, 3}), "start at 0");
  EXPECT_REFUSED(plan.update(ctx(), Offsets{0, 1, 2, 3, 4}), "capacity of 3");
  EXPECT_EQ(plan.device_offsets().data(), address);
  EXPECT_EQ(floats(plan.device_offsets()), (std::vector<float>{0, 0, 5, 5}));
  EXPECT_EQ(plan.sequences(), 2);
  EXPECT_EQ(plan.longest(), 5);
}

TEST(ContextOptionsTest, BadOnesAreNamed) {
  EXPECT_REFUSED(Context(Device::cpu(), {.threads = -1}), "threads", "-1");
  EXPECT_REFUSED(Context(Device::cpu(), {.cpu_target = "mmx"}), "mmx", cpu_targets().front());
  EXPECT_REFUSED(Context(Device::cuda(99)), "cuda:99");
}

}  // namespace
}  // namespace amaxis::test
