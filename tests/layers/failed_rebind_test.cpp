// A move to another device that fails part of the way leaves the whole layer where it was.
#include <deque>

#include "amaxis/core/error.h"
#include "amaxis/layers/attention.h"
#include "amaxis/layers/gated_delta.h"
#include "amaxis/layers/latent_attention.h"
#include "amaxis/layers/mlp.h"
#include "layers/linear_fixture.h"

namespace amaxis::test {
namespace {

// Host memory that runs out after a number of blocks.
class ScarceAllocator final : public Allocator {
 public:
  void* allocate(std::size_t bytes) override {
    if (blocks_left-- == 0) throw Error("no memory left");
    return blocks_.emplace_back(source_, DType::u8, Shape{static_cast<std::int64_t>(bytes)}).data();
  }
  void deallocate(void* /*data*/, std::size_t /*bytes*/) noexcept override {}

  int blocks_left = -1;

 private:
  Context source_{Device::cpu()};
  std::vector<Tensor> blocks_;
};

class FailedRebind : public DeviceTest {
 protected:
  // `weights(zeros)` makes the layer's weights from a function that takes a shape.
  template <typename Layer, typename Weights, typename... Options>
  void expect_all_or_nothing(const Weights& weights, const Options&... options) {
    const auto allocator = std::make_shared<ScarceAllocator>();
    Context cpu(Device::cpu(), {.allocator = allocator});
    std::deque<Tensor> tensors;
    const auto weights_on = [&](Context& context) {
      return weights([&](const Shape& shape) -> TensorView {
        return tensors.emplace_back(Tensor::zeros(context, DType::f32, shape));
      });
    };
    Layer layer(ctx(), kDelayed, "l", weights_on(ctx()), options...);
    const auto moved = weights_on(cpu);
    const auto expect_on = [&](Device device) {
      for (const Linear* linear : layer.linears()) {
        EXPECT_EQ(linear->weight().device(), device) << linear->name();
        EXPECT_EQ(linear->scaling().device(), device) << linear->name();
      }
    };

    int failures = 0;
    for (; failures < 100; ++failures) {
      allocator->blocks_left = failures;
      try {
        layer.rebind(cpu, moved);
        break;
      } catch (const Error&) {
        expect_on(ctx().device());
      }
    }
    EXPECT_GE(failures, std::ssize(layer.linears()));
    expect_on(cpu.device());
  }
};
INSTANTIATE_TEST_SUITE_P(, FailedRebind, ::testing::Values("cuda"),
                         [](const auto& instance) { return instance.param; });

TEST_P(FailedRebind, OfMlp) {
  expect_all_or_nothing<Mlp>([](const auto& zeros) {
    return Mlp::Weights{.gate_up = zeros({32, 16}), .down = zeros({16, 16})};
  });
}

TEST_P(FailedRebind, OfAttention) {
  const auto weights = [](const auto& zeros) {
    return Attention::Weights{.qkv = zeros({48, 16}), .out = zeros({16, 16})};
  };
  expect_all_or_nothing<Attention>(weights, Attention::Options{.heads = 1, .rope = RopeOptions{}});
}

TEST_P(FailedRebind, OfLatentAttention) {
  const auto weights = [](const auto& zeros) {
    return LatentAttention::Weights{.q_down = zeros({16, 16}),
                                    .q_norm = zeros({16}),
                                    .q = zeros({32, 16}),
                                    .kv_down = zeros({32, 16}),
                                    .kv_norm = zeros({16}),
                                    .kv_up = zeros({32, 16}),
                                    .out = zeros({16, 16})};
  };
  expect_all_or_nothing<LatentAttention>(weights, LatentAttention::Options{.heads = 1});
}

TEST_P(FailedRebind, OfGatedDelta) {
  const auto weights = [](const auto& zeros) {
    return GatedDelta::Weights{.qkv = zeros({48, 16}),
                               .gates = zeros({18, 16}),
                               .conv = zeros({48, 4}),
                               .a_log = zeros({1}),
                               .dt_bias = zeros({1}),
                               .norm = zeros({16}),
                               .out = zeros({16, 16})};
  };
  expect_all_or_nothing<GatedDelta>(weights, GatedDelta::Options{});
}

}  // namespace
}  // namespace amaxis::test
