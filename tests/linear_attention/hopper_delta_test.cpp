// The Hopper kernels of the delta rule, at lengths that mix TMA and gathered chunks and wrap their
// rings.
#include <algorithm>
#include <cmath>
#include <functional>

#include "amaxis/core/graph.h"
#include "linear_attention/delta_call.h"

namespace amaxis::test {
namespace {

using enum DType;
using Floats = std::vector<float>;
using Names = std::vector<std::string>;

constexpr std::int64_t kSize = 128;

DeltaSizes at_hopper_size(DeltaSizes sizes) {
  sizes.key_size = sizes.value_size = kSize;
  return sizes;
}

class HopperDelta : public DeviceTest {
 protected:
  using Edit = std::function<void(DeltaValues&)>;

  /// The tensor-core kernels that `work` launches.
  Names kernels_of(const std::function<void()>& work) {
    Names names;
    ctx().observe_kernels([&](std::string_view name) {
      if (name.starts_with("delta_") && !name.starts_with("delta_general") &&
          !name.starts_with("delta_recurrent")) {
        names.emplace_back(name);
      }
    });
    work();
    ctx().observe_kernels({});
    return names;
  }

  /// With both kinds of gate.
  void expect_right(DeltaSizes sizes, const Edit& edit = {}, double amplification = 1) {
    sizes = at_hopper_size(sizes);
    for (const bool per_channel : {false, true}) {
      sizes.per_channel = per_channel;
      DeltaValues values(sizes);
      if (edit) edit(values);
      DeltaCall call(ctx(), sizes, values);
      const std::string prepare =
          per_channel ? "delta_prepare_by_channel_hopper" : "delta_prepare_by_head_hopper";
      EXPECT_EQ(kernels_of([&] { call.expect_matches_reference(amplification); }),
                (Names{prepare, "delta_scan_hopper", prepare, "delta_reverse_scan_hopper",
                       "delta_gradients_hopper"}));
    }
  }

  std::vector<Floats> results_of(const DeltaCall& call) {
    std::vector<Floats> all(DeltaCall::kResults);
    std::ranges::transform(call.results, all.begin(),
                           [&](const TensorView& result) { return floats(result); });
    return all;
  }
};
AMAXIS_ON_HOPPER_TOO(HopperDelta);

// A single stream also gives each slice of the state a block of its own.
TEST_P(HopperDelta, FiveChunks) {
  expect_right({.offsets = {0, 4 * 64 + 9}});
}

TEST_P(HopperDelta, RaggedAndEmptySequencesOfGroupedHeads) {
  expect_right({.offsets = {0, 0, 1, 66}, .heads = 2, .dtype = f16});
}

// More streams than half of any card's SMs, so a block takes both slices. Most are empty.
TEST_P(HopperDelta, TwoConsumersShareARing) {
  DeltaSizes sizes =
      at_hopper_size({.offsets = std::vector<std::int64_t>(is_emulated() ? 3 : 200)});
  sizes.offsets.back() = 3 * 64;
  DeltaCall(ctx(), sizes, DeltaValues(sizes)).expect_matches_reference();
}

TEST_P(HopperDelta, StrongGates) {
  expect_right({.offsets = {0, 70}},
               [](DeltaValues& values) { std::ranges::fill(values.g, std::log(1e-12f)); });
  expect_right({.offsets = {0, 64}}, [](DeltaValues& values) {
    for (std::size_t i = 0; i < values.g.size(); i += 21) {
      values.g[i] = i % 2 == 0 ? -INFINITY : -30.0f;
    }
  });
}

// Its first sequence repeats one key at a beta of 2. Only FP32 comes this near the reference.
TEST_P(HopperDelta, AnIllConditionedStreamIsLeftToFp32) {
  const DeltaSizes sizes = at_hopper_size({.offsets = {0, 64, 69}});
  DeltaValues values(sizes);
  for (std::int64_t i = 0; i < 64 * kSize; ++i) {
    values.k[i] = i % 2 == 0 ? 0.125f : 0.0f;
  }
  std::fill_n(values.beta.begin(), 64, 2.0f);
  std::ranges::fill(values.g, -0.001f);
  DeltaCall call(ctx(), sizes, values);
  call.expect_matches_reference();

  DeltaSizes wide = sizes;
  wide.dtype = f32;
  values.v = floats(call.inputs.v);
  DeltaCall exact(ctx(), wide, values);
  gated_delta_evaluate(ctx(), exact.inputs, exact.forward_results());
  gated_delta_evaluate(ctx(), call.inputs, call.forward_results());
  EXPECT_EQ(floats(call.results[DeltaCall::final_state].select(0, 0)),
            floats(exact.results[DeltaCall::final_state].select(0, 0)));
}

// A box that starts in the first sequence's last chunk would reach into the second sequence.
TEST_P(HopperDelta, NanInTheNextSequenceChangesNoBit) {
  const DeltaSizes sizes = at_hopper_size({.offsets = {0, 40, 80}});
  DeltaValues values(sizes);
  DeltaCall clean(ctx(), sizes, values);
  clean.run();
  for (Floats* input : {&values.q, &values.k, &values.v, &values.g, &values.beta, &values.dout}) {
    std::fill(input->begin() + std::ssize(*input) / 2, input->end(), NAN);
  }
  DeltaCall call(ctx(), sizes, values);
  call.run();
  for (int i = 0; i < DeltaCall::kResults; ++i) {
    const auto first_half = [&](const TensorView& result) {
      return floats(result.slice(0, 0, result.size(0) / 2));
    };
    EXPECT_EQ(first_half(call.results[i]), first_half(clean.results[i])) << "result " << i;
  }
}

TEST_P(HopperDelta, TmaFollowsAHeadMajorBatch) {
  const DeltaSizes sizes = at_hopper_size({.offsets = {0, 64, 128}, .key_heads = 2, .heads = 2});
  const DeltaCall call(ctx(), sizes, DeltaValues(sizes));
  gated_delta_evaluate(ctx(), call.inputs, call.forward_results());
  std::vector<Tensor> memory;
  const auto head_major = [&](const TensorView& packed) {
    const TensorView moved = packed.reshape({2, 64, 2, kSize}).transpose(1, 2);
    return memory.emplace_back(tensor(floats(moved), bf16, moved.shape())).transpose(1, 2);
  };
  const DeltaInputs& in = call.inputs;
  const TensorView out = head_major(call.upstream.out);
  gated_delta_evaluate(ctx(),
                       {head_major(in.q), head_major(in.k), head_major(in.v),
                        in.g.reshape({2, 64, 2}), in.beta.reshape({2, 64, 2}), in.initial_state},
                       {out});
  EXPECT_EQ(floats(out), floats(call.results[DeltaCall::out]));
}

TEST_P(HopperDelta, GradientsAccumulateOrAreLeftOut) {
  const DeltaSizes sizes = at_hopper_size({.offsets = {0, 9}});
  DeltaCall call(ctx(), sizes, DeltaValues(sizes));
  call.run();
  std::vector<Floats> expected = results_of(call);
  const ChunkStates saved = gated_delta(ctx(), call.inputs, call.forward_results());
  gated_delta_backward(ctx(), call.inputs, saved, call.upstream,
                       {.v = accumulate(call.results[DeltaCall::dv]),
                        .initial_state = accumulate(call.results[DeltaCall::dinitial_state])});
  for (int i = 0; i < DeltaCall::kResults; ++i) {
    const bool added = i == DeltaCall::dv || i == DeltaCall::dinitial_state;
    std::ranges::for_each(expected[i], [&](float& value) { value *= added ? 2 : 1; });
    const TensorView& result = call.results[i];
    EXPECT_TRUE(is_close(floats(result), expected[i], added ? tolerance_of(result.dtype()) : 0.0))
        << "result " << i;
  }
}

// The graph has blocks for three chunks, and the batch that it replays on has two.
TEST_P(HopperDelta, AGraphReplaysOnOtherLengths) {
  const DeltaSizes sizes = at_hopper_size({.offsets = {0, 30, 67}});
  DeltaCall call(ctx(), sizes, DeltaValues(sizes));
  Graph graph(ctx(), [&] { call.run(); });
  call.plan.update(ctx(), std::vector<std::int64_t>{0, 3, 67});
  graph.replay(ctx());
  const std::vector<Floats> replayed = results_of(call);
  call.run();
  EXPECT_EQ(replayed, results_of(call));
}

TEST_P(HopperDelta, OtherSizesAndTypesKeepTheirKernels) {
  const auto forward_kernels = [&](const DeltaSizes& sizes) {
    const DeltaCall call(ctx(), sizes, DeltaValues(sizes));
    return kernels_of([&] { gated_delta_evaluate(ctx(), call.inputs, call.forward_results()); });
  };
  const Names other = {"delta_prepare_by_head", "delta_scan"};
  EXPECT_EQ(forward_kernels({.offsets = {0, 2}, .key_size = kSize, .value_size = 8}), other);
  EXPECT_EQ(forward_kernels({.offsets = {0, 2}, .key_size = 8, .value_size = kSize}), other);
  EXPECT_EQ(forward_kernels(at_hopper_size({.offsets = {0, 2}, .dtype = f32})), Names{});
}

}  // namespace
}  // namespace amaxis::test
