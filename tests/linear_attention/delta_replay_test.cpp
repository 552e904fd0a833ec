// One captured call of the delta rule serves every batch that its plan can hold.
#include "amaxis/core/graph.h"
#include "linear_attention/delta_call.h"

namespace amaxis::test {
namespace {

using Offsets = std::vector<std::int64_t>;

class DeltaReplay : public DeviceTest {
 protected:
  // Replays `graph` on each batch, and compares with `work` called plainly.
  void expect_follows(Graph& graph, const std::function<void()>& work, DeltaCall& call,
                      const std::vector<Offsets>& batches) {
    const auto results_of = [&](const std::function<void()>& run) {
      for (const TensorView& result : call.results) {
        cast(ctx(), Tensor::zeros(ctx(), DType::f32, result.shape()), result);
      }
      run();
      std::vector<std::vector<float>> all;
      all.reserve(call.results.size());
      for (const TensorView& result : call.results) {
        all.push_back(floats(result));
      }
      return all;
    };
    for (const Offsets& offsets : batches) {
      call.plan.update(ctx(), offsets);
      EXPECT_EQ(results_of([&] { graph.replay(ctx()); }), results_of(work));
    }
  }
};
AMAXIS_ON_EVERY_DEVICE(DeltaReplay);

TEST_P(DeltaReplay, FollowsMoreOrFewerSequencesAndChunks) {
  for (const DType dtype : {DType::bf16, DType::f32}) {
    const DeltaSizes sizes{.offsets = {0, 67}, .key_size = 8, .value_size = 8, .dtype = dtype};
    DeltaCall call(ctx(), sizes, DeltaValues(sizes));
    call.plan = SequencePlan(ctx(), sizes.offsets, /*capacity=*/3);
    call.inputs.initial_state = {};
    DeltaGradients gradients = call.gradients();
    gradients.initial_state = {};
    const auto work = [&] {
      const ChunkStates saved = gated_delta(ctx(), call.inputs, {call.results[DeltaCall::out]});
      gated_delta_backward(ctx(), call.inputs, saved, {call.upstream.out}, gradients);
    };
    Graph graph(ctx(), work);
    // The first has as many chunks as 67 tokens in 3 sequences can.
    expect_follows(graph, work, call, {{0, 1, 66, 67}, {0, 30, 67}});
  }
}

TEST_P(DeltaReplay, StatesFixTheNumberOfSequencesButNotTheirLengths) {
  const DeltaSizes sizes{.offsets = {0, 0, 40}, .key_size = 8, .value_size = 8};
  DeltaCall call(ctx(), sizes, DeltaValues(sizes));
  const auto work = [&] { call.run(); };
  Graph graph(ctx(), work);
  expect_follows(graph, work, call, {{0, 15, 40}});

  call.plan.update(ctx(), Offsets{0, 40});
  // On the CPU a replay is the call itself, which refuses in its own words.
  const bool captured = ctx().device().is_cuda();
  EXPECT_REFUSED(graph.replay(ctx()), captured ? "the 2 sequences" : "initial_state",
                 captured ? "got 1" : "[1, ");
  call.plan.update(ctx(), Offsets{0, 15, 41});
  EXPECT_REFUSED(graph.replay(ctx()), "40 tokens", "41");
  call.plan.update(ctx(), sizes.offsets);
  EXPECT_TRUE(graph.can_replay());
}

}  // namespace
}  // namespace amaxis::test
