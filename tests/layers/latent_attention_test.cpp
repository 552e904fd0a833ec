// LatentAttention over a cache.
#include "amaxis/layers/latent_attention.h"

#include <fmt/core.h>

#include "layers/forked_calls.h"
#include "layers/latent_fixture.h"

namespace amaxis::test::latent_layer {
namespace {

class LatentAttentionLayer : public LatentTest {
 protected:
  void expect_forked_calls(const LayerRecipe& recipe, bool low_rank, DType dtype,
                           double tolerance) {
    SCOPED_TRACE(fmt::format("{}, low rank {}", to_string(dtype), low_rank));
    const Parameters parameters(ctx(), low_rank, f32);
    LatentAttention layer(ctx(), recipe, "mla", parameters.weights(), {.heads = Sizes::kHeads});
    EXPECT_EQ(layer.linears().size(), low_rank ? 4u : 3u);
    ForkedCalls calls(ctx(), /*truncated=*/low_rank);
    const Tensor x = random(dtype, {ForkedCalls::kTokens, Sizes::kWidth}, 10);
    const Tensor dy = random(dtype, x.shape(), 11);
    const Tensor y = poisoned(dtype, x.shape());
    const Tensor dx = poisoned(dtype, x.shape());
    const Parameters sums(ctx(), low_rank, f32, 0.0f);
    calls.train(layer, x, y, dy, dx, sums.gradients(true));

    const LatentReference expected = solve(parameters, calls.offsets(), calls.written_out(x),
                                           calls.written_out(dy, /*divided=*/true));
    EXPECT_TRUE(is_close(floats(calls.written_out(y)), flat(expected.y), tolerance));
    EXPECT_TRUE(is_close(floats(dx), calls.summed(flat(expected.dx)), tolerance));
    expect_close(sums, expected, tolerance);

    const Tensor evaluated = poisoned(dtype, x.shape());
    calls.evaluate(layer, x, evaluated);
    EXPECT_TRUE(is_identical(floats(evaluated), floats(y)));
  }
};
AMAXIS_ON_EVERY_DEVICE(LatentAttentionLayer);

TEST_P(LatentAttentionLayer, AForkedPrefixMatchesTheExpandedReference) {
  expect_forked_calls(kNone, true, f32, layer_tolerance(f32));
  expect_forked_calls(kNone, false, f32, layer_tolerance(f32));
  expect_forked_calls(kNone, true, f16, layer_tolerance(f16));
}

// The second step's values are smaller, so delayed scales differ from current ones.
TEST_P(LatentAttentionLayer, Fp8MatchesAReferenceThatQuantizesAlike) {
  for (const LayerRecipe& recipe : kExactFp8Recipes) {
    SCOPED_TRACE(to_string(recipe.scaling));
    Rig rig(ctx(), recipe);
    StepHooks hooks(ctx(), {&rig.layer});
    projections_ = {recipe, f32};
    for (const float deviation : {1.4f, 1.0f}) {
      const Tensor x = random(f32, rig.x.shape(), 10, deviation);
      const Tensor dy = random(f32, x.shape(), 11, deviation);
      const Tensor dx = poisoned(f32, x.shape());
      const Parameters gradients(ctx(), true, f32, NAN);
      rig.layer.backward(ctx(), rig.plan, rig.storage,
                         rig.layer.forward(ctx(), rig.plan, rig.storage, x, rig.y), dy,
                         gradients.gradients(false, dx));
      const LatentReference expected = solve(rig.parameters, {0, 5, 7}, x, dy);
      EXPECT_TRUE(is_close(floats(rig.y), flat(expected.y), kFp8Tolerance));
      EXPECT_TRUE(is_close(floats(dx), flat(expected.dx), kFp8Tolerance));
      expect_close(gradients, expected, kFp8Tolerance);
      hooks.after_step(ctx());
      projections_.advance();
    }
  }
}

// Under `rowwise` a token's forward casts do not depend on the call that it is in.
TEST_P(LatentAttentionLayer, AForkedPrefixUnderFp8MatchesTheExpandedReference) {
  const LayerRecipe recipe{.scaling = Scaling::rowwise, .strategy = Strategy::carrier};
  const Parameters parameters(ctx(), true, f32);
  LatentAttention layer(ctx(), recipe, "mla", parameters.weights(), {.heads = Sizes::kHeads});
  ForkedCalls calls(ctx(), /*truncated=*/true);
  const Tensor x = random(f32, {ForkedCalls::kTokens, Sizes::kWidth}, 10);
  const Tensor y = poisoned(f32, x.shape());
  const Parameters sums(ctx(), true, f32, 0.0f);
  const Tensor dx = poisoned(f32, x.shape());
  calls.train(layer, x, y, x, dx, sums.gradients(true));
  projections_ = {recipe, f32};
  const Tensor all_x = calls.written_out(x);
  const LatentReference expected = solve(parameters, calls.offsets(), all_x, all_x);
  EXPECT_TRUE(is_close(floats(calls.written_out(y)), flat(expected.y), kFp8Tolerance));
}

TEST_P(LatentAttentionLayer, OverwritesGradientsOfAnotherTypeAndWorksInPlace) {
  Rig rig(ctx(), kNone, bf16);
  const LatentReference expected = solve(rig.parameters, {0, 5, 7}, rig.x, rig.dy);
  const Parameters gradients(ctx(), true, f16, NAN);
  const LatentAttention::Saved saved =
      rig.layer.forward(ctx(), rig.plan, rig.storage, rig.x, rig.x);
  rig.layer.backward(ctx(), rig.plan, rig.storage, saved, rig.dy, {});
  rig.layer.backward(ctx(), rig.plan, rig.storage, saved, rig.dy,
                     gradients.gradients(false, rig.dy));
  EXPECT_TRUE(is_close(floats(rig.x), flat(expected.y), layer_tolerance(bf16)));
  EXPECT_TRUE(is_close(floats(rig.dy), flat(expected.dx), layer_tolerance(bf16)));
  expect_close(gradients, expected, layer_tolerance(bf16));
}

// A cast to E4M3 moves a value by at most 1/16 of itself. The second call reads the first's rows.
TEST_P(LatentAttentionLayer, AnFp8CacheDiffersOnlyByItsRounding) {
  Rig rig(ctx(), kNone, bf16);
  PagedCache cache(2, 4);
  const KeyValue wide = rig.layer.add_storage(ctx(), cache, bf16);
  const Fp8Cache narrow = rig.layer.add_fp8_storage(ctx(), cache);
  const Tensor y = poisoned(bf16, rig.x.shape());
  const PagedCache::Sequence sequence = cache.create();
  for (const auto& [begin, end] : {std::pair{0, 6}, {6, 7}}) {
    cache.extend(ctx(), {{sequence, end - begin}}, rig.plan);
    const TensorView x = rig.x.slice(0, begin, end);
    rig.layer.evaluate(ctx(), rig.plan, wide, x, rig.y.slice(0, begin, end));
    rig.layer.evaluate(ctx(), rig.plan, narrow, x, y.slice(0, begin, end));
  }
  EXPECT_TRUE(is_close(floats(y), floats(rig.y), 0x1p-4));
  for (const auto part : {&KeyValue::k, &KeyValue::v}) {
    std::vector<float> rows = floats(narrow.codes.*part);
    const std::vector<float> scales = floats(narrow.scales.*part);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      rows[i] *= scales[i * scales.size() / rows.size()];
    }
    EXPECT_TRUE(is_close(rows, floats(wide.*part), 0x1p-4));
  }

  const TensorView x = rig.x.slice(0, 0, 1);
  EXPECT_REFUSED(rig.layer.evaluate(ctx(), rig.plan, narrow.codes, x, x), "mla", "cache");
  EXPECT_REFUSED(rig.layer.evaluate(ctx(), rig.plan, Fp8Cache(wide, narrow.scales), x, x), "mla",
                 "e4m3");
  EXPECT_REFUSED(rig.layer.evaluate(ctx(), rig.plan, Fp8Cache(narrow.codes, {}), x, x), "mla",
                 "cache.scales");
}

TEST_P(LatentAttentionLayer, NoTokensGiveZeroGradients) {
  Rig rig(ctx(), kDelayed, bf16);
  rig.cache.extend(ctx(), {{rig.cache.create(), 0}}, rig.plan);
  const TensorView none = rig.x.slice(0, 0, 0);
  const Parameters gradients(ctx(), true, f32, NAN);
  rig.layer.backward(ctx(), rig.plan, rig.storage,
                     rig.layer.forward(ctx(), rig.plan, rig.storage, none, none), none,
                     gradients.gradients(false, none));
  for (const Tensor& gradient : gradients.all) {
    EXPECT_EQ(floats(gradient), std::vector<float>(gradient.elements(), 0.0f));
  }
}

TEST_P(LatentAttentionLayer, RefusalsChangeNoState) {
  Rig rig(ctx(), kDelayed);
  const auto forward = [&](const KeyValue& cache, const TensorView& x, const TensorView& y) {
    return rig.layer.forward(ctx(), rig.plan, cache, x, y);
  };
  std::vector<ScalingSnapshot> before = rig.state(ctx());
  EXPECT_REFUSED(forward(rig.storage, rig.x.slice(0, 0, 6), rig.y), "mla", "7 tokens");
  EXPECT_REFUSED(forward(rig.storage, rig.x, rig.y.slice(1, 0, 8)), "y");
  EXPECT_REFUSED(forward({rig.storage.v, rig.storage.k}, rig.x, rig.y), "cache");
  EXPECT_REFUSED(forward(rig.layer.add_storage(ctx(), rig.cache, f16), rig.x, rig.y), "f16");
  EXPECT_REFUSED(rig.layer.forward(ctx(), PagedPlan(), rig.storage, rig.x, rig.y), "plan");
  EXPECT_EQ(rig.state(ctx()), before);
  EXPECT_EQ(floats(rig.storage.k), std::vector<float>(rig.storage.k.elements(), 0.0f));

  const LatentAttention::Saved saved = forward(rig.storage, rig.x, rig.y);
  ASSERT_NE(rig.state(ctx()), before);
  before = rig.state(ctx());
  const auto backward = [&](const LatentAttention::Gradients& gradients) {
    rig.layer.backward(ctx(), rig.plan, rig.storage, saved, rig.dy, gradients);
  };
  EXPECT_REFUSED(backward({.input = rig.y.slice(0, 0, 6)}), "gradients.input");
  EXPECT_REFUSED(backward({.q_down = rig.y}), "gradients.q_down");
  EXPECT_REFUSED(backward({.kv_up = rig.parameters.all[kKvUp]}), "gradients.kv_up");
  EXPECT_REFUSED(backward({.cache = rig.storage}), "gradients.cache");
  EXPECT_REFUSED(backward({.cache = {.v = rig.storage.v}}), "gradients.cache");
  EXPECT_REFUSED(rig.layer.backward(ctx(), rig.plan, rig.storage, {}, rig.dy, {}), "saved");
  rig.cache.extend(ctx(), {{rig.cache.create(), 7}}, rig.plan);
  EXPECT_REFUSED(backward({}), "plan", "forward");
  EXPECT_EQ(rig.state(ctx()), before);
}

TEST_P(LatentAttentionLayer, RefusesWeightsThatDoNotGoTogether) {
  using Weights = LatentAttention::Weights;
  const Parameters parameters(ctx(), true, f32);
  const auto make = [&](TensorView Weights::* field, const TensorView& view, int heads = 3) {
    Weights weights = parameters.weights();
    weights.*field = view;
    return LatentAttention(ctx(), kNone, "mla", weights, {.heads = heads});
  };
  const auto& all = parameters.all;
  EXPECT_REFUSED(make(&Weights::q, all[kQ], 0), "heads");
  EXPECT_REFUSED(make(&Weights::q, all[kQ], 2), "weights.q");
  EXPECT_REFUSED(make(&Weights::q_norm, {}), "weights.q_norm");
  EXPECT_REFUSED(make(&Weights::q_down, {}), "weights.q_down");
  EXPECT_REFUSED(make(&Weights::kv_norm, all[kQNorm]), "weights.kv_norm");
  EXPECT_REFUSED(make(&Weights::kv_down, all[kKvDown].slice(0, 0, 14)), "weights.kv_down");
  EXPECT_REFUSED(make(&Weights::kv_up, all[kKvUp].slice(0, 0, 15)), "weights.kv_up");
  EXPECT_REFUSED(make(&Weights::out, all[kQ]), "weights.out");
}

TEST_P(LatentAttentionLayer, RebindReadsTheMovedWeightsAndKeepsTheState) {
  Rig rig(ctx(), kDelayed);
  std::ignore = rig.layer.forward(ctx(), rig.plan, rig.storage, rig.x, rig.y);
  const std::vector<float> y = floats(rig.y);
  const std::vector<ScalingSnapshot> state = rig.state(ctx());
  EXPECT_REFUSED(rig.layer.rebind(ctx(), Parameters(ctx(), false, f32).weights()), "q_down");

  const Parameters moved(ctx(), true, f32);
  rig.layer.rebind(ctx(), moved.weights());
  EXPECT_EQ(rig.state(ctx()), state);
  for (const Tensor& old : rig.parameters.all) {
    zero(ctx(), old);
  }
  for (Linear* linear : rig.layer.linears()) {
    linear->weights_changed();
  }
  std::ignore = rig.layer.forward(ctx(), rig.plan, rig.storage, rig.x, rig.y);
  EXPECT_TRUE(is_identical(floats(rig.y), y));
}

}  // namespace
}  // namespace amaxis::test::latent_layer
