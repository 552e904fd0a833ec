// One captured call of dense attention serves every batch that its plan can hold.
#include "amaxis/attention/attention.h"
#include "amaxis/core/graph.h"
#include "support/device_test.h"

namespace amaxis::test {
namespace {

using Offsets = std::vector<std::int64_t>;

class AttentionReplay : public DeviceTest {};
AMAXIS_ON_EVERY_DEVICE(AttentionReplay);
AMAXIS_ON_HOPPER_TOO(AttentionReplay);

TEST_P(AttentionReplay, FollowsThePlanWithinItsCapacity) {
  const Shape shape{140, 1, 16};
  SequencePlan plan(ctx(), Offsets{0, 70, 140}, /*capacity=*/4);
  const Tensor q = random(DType::bf16, shape, 1);
  const Tensor k = random(DType::bf16, shape, 2);
  const Tensor v = random(DType::bf16, shape, 3);
  const Tensor lse(ctx(), DType::f32, {140, 1});
  const Tensor results(ctx(), DType::bf16, {4, 140, 1, 16});  // out, dq, dk, dv
  const auto work = [&] {
    const AttentionOptions options{.causal = Causal::top_left, .deterministic = true};
    const AttentionResults forward{results.select(0, 0), lse};
    zero(ctx(), results);
    attention(ctx(), {q, k, v, &plan}, forward, options);
    attention_backward(ctx(), {q, k, v, &plan}, forward, /*dout=*/q,
                       {results.select(0, 1), results.select(0, 2), results.select(0, 3)}, options);
  };
  Graph graph(ctx(), work);
  for (const Offsets& offsets : {Offsets{0, 140}, Offsets{0, 1, 1, 131, 140}}) {
    plan.update(ctx(), offsets);
    graph.replay(ctx());
    const std::vector<float> replayed = floats(results);
    work();
    EXPECT_EQ(replayed, floats(results));
  }
  plan.update(ctx(), Offsets{0, 139});
  EXPECT_REFUSED(graph.replay(ctx()), "140 tokens");
}

}  // namespace
}  // namespace amaxis::test
