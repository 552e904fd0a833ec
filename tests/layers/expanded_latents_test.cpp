// LatentAttention without a cache.
#include <fmt/core.h>

#include <functional>

#include "amaxis/ops/rms_norm.h"
#include "layers/latent_fixture.h"
#include "support/heap_counter.h"

namespace amaxis::test::latent_layer {
namespace {

class ExpandedLatents : public LatentTest {
 protected:
  static constexpr LatentAttention::Options kExpands{
      .heads = Sizes::kHeads, .deterministic = true, .expands = true};
  const std::vector<std::int64_t> offsets_ = {0, 5, 5, 6, 9};

  Tensor tokens(DType dtype, std::uint32_t seed, float deviation = 1.0f) {
    return random(dtype, {offsets_.back(), Sizes::kWidth}, seed, deviation);
  }

  // Sets `plan` to append the sequences of `offsets_`.
  void start_sequences(PagedCache& cache, PagedPlan& plan) {
    std::vector<PagedCache::Extension> sequences;
    for (std::size_t i = 1; i < offsets_.size(); ++i) {
      sequences.push_back({cache.create(), offsets_[i] - offsets_[i - 1]});
    }
    cache.extend(ctx(), sequences, plan);
  }

  // Returns y and dx, which replace x and dy.
  std::array<std::vector<float>, 2> train(LatentAttention& layer, const TensorView& x,
                                          const TensorView& dy,
                                          LatentAttention::Gradients gradients) {
    const SequencePlan plan(ctx(), offsets_);
    gradients.input = dy;
    layer.backward(ctx(), plan, layer.forward(ctx(), plan, x, x), dy, gradients);
    return {floats(x), floats(dy)};
  }

  void expect_reference(LatentAttention& layer, const Parameters& parameters, DType dtype,
                        double tolerance, float deviation = 1.0f) {
    const Tensor x = tokens(dtype, 10, deviation);
    const Tensor dy = tokens(dtype, 11, deviation);
    const LatentReference expected = solve(parameters, offsets_, x, dy, /*expands=*/true);
    const Tensor evaluated = poisoned(dtype, x.shape());
    layer.evaluate(ctx(), SequencePlan(ctx(), offsets_), x, evaluated);
    const Parameters gradients(ctx(), bool(parameters.all[kQDown]), f32, NAN);
    const auto [y, dx] = train(layer, x, dy, gradients.gradients(false));
    EXPECT_TRUE(is_close(y, flat(expected.y), tolerance));
    EXPECT_TRUE(is_close(dx, flat(expected.dx), tolerance));
    EXPECT_TRUE(is_identical(floats(evaluated), y));
    expect_close(gradients, expected, tolerance);
  }

  // A layer whose sizes suit tensor cores and the fused casts.
  LatentAttention aligned_layer(const LayerRecipe& recipe, std::int64_t heads,
                                LatentAttention::Gradients& gradients) {
    const Shape shapes[] = {{heads * 24, 16}, {16, 32},         {16}, {24, 32}, {16},
                            {heads * 32, 16}, {32, heads * 16}, {32}};
    LatentAttention::Weights weights;
    for (std::size_t i = 0; i < std::size(shapes); ++i) {
      const auto& row = LatentAttention::kWeightTable[i];
      const float deviation = shapes[i].rank() == 2 ? 0.2f : 1.0f;
      weights.*row.weight = memory_.emplace_back(random(f32, shapes[i], i, deviation));
      gradients.*row.gradient = memory_.emplace_back(poisoned(f32, shapes[i]));
    }
    return {ctx(), recipe, "mla", weights, {.heads = heads, .expands = true}};
  }

  std::vector<std::string> kernels_of(const std::function<void()>& call) {
    std::vector<std::string> names;
    ctx().observe_kernels([&](std::string_view name) { names.emplace_back(name); });
    call();
    ctx().observe_kernels({});
    return names;
  }

 private:
  std::vector<Tensor> memory_;
};
AMAXIS_ON_EVERY_DEVICE(ExpandedLatents);

TEST_P(ExpandedLatents, MatchTheReference) {
  for (const auto& [low_rank, dtype] : {std::pair{true, f32}, {false, f32}, {true, f16}}) {
    SCOPED_TRACE(fmt::format("{}, low rank {}", to_string(dtype), low_rank));
    const Parameters parameters(ctx(), low_rank, f32);
    LatentAttention layer(ctx(), kNone, "mla", parameters.weights(), kExpands);
    EXPECT_EQ(layer.linears().size(), low_rank ? 5u : 4u);
    EXPECT_EQ(layer.linears().back()->name(), "mla.kv_up");
    expect_reference(layer, parameters, dtype, layer_tolerance(dtype));
  }
}

TEST_P(ExpandedLatents, CastKvUpToFp8AsTheReferenceDoes) {
  for (const LayerRecipe& recipe : kExactFp8Recipes) {
    SCOPED_TRACE(to_string(recipe.scaling));
    const Parameters parameters(ctx(), true, f32);
    LatentAttention layer(ctx(), recipe, "mla", parameters.weights(), kExpands);
    StepHooks hooks(ctx(), {&layer});
    projections_ = {recipe, f32};
    for (const float deviation : {1.4f, 1.0f}) {
      expect_reference(layer, parameters, f32, kFp8Tolerance, deviation);
      hooks.after_step(ctx());
      projections_.advance();
    }
  }
}

TEST_P(ExpandedLatents, AgreeWithTheCachedFormOnTensorCores) {
  LatentAttention::Gradients gradients;
  LatentAttention layer = aligned_layer(kNone, 3, gradients);
  const auto inputs = [&](std::uint32_t seed) { return random(f16, {offsets_.back(), 32}, seed); };
  const auto [y, dx] = train(layer, inputs(10), inputs(11), gradients);
  std::vector<std::vector<float>> expanded;
  for (const auto& row : LatentAttention::kWeightTable) {
    expanded.push_back(floats((gradients.*row.gradient).tensor));
    zero(ctx(), (gradients.*row.gradient).tensor);
  }

  PagedCache cache(4, 4);
  PagedPlan plan;
  start_sequences(cache, plan);
  const KeyValue storage = layer.add_storage(ctx(), cache, f16);
  const Tensor x = inputs(10);
  const Tensor dy = inputs(11);
  gradients.input = dy;
  layer.backward(ctx(), plan, storage, layer.forward(ctx(), plan, storage, x, x), dy, gradients);
  EXPECT_TRUE(is_close(floats(x), y, layer_tolerance(f16)));
  EXPECT_TRUE(is_close(floats(dy), dx, layer_tolerance(f16)));
  for (std::size_t i = 0; i < expanded.size(); ++i) {
    const auto& row = LatentAttention::kWeightTable[i];
    EXPECT_TRUE(
        is_close(floats((gradients.*row.gradient).tensor), expanded[i], layer_tolerance(f16)))
        << row.name;
  }
}

TEST_P(ExpandedLatents, NeitherFormsLaunchesGrowWithTheHeads) {
  const auto kernels_with = [&](std::int64_t heads) {
    LatentAttention::Gradients gradients;
    LatentAttention layer = aligned_layer(kCurrent, heads, gradients);
    const Tensor x = random(bf16, {offsets_.back(), 32}, 10);
    PagedCache cache(4, 4);
    PagedPlan plan;
    start_sequences(cache, plan);
    const KeyValue storage = layer.add_storage(ctx(), cache, bf16);
    return kernels_of([&] {
      train(layer, x, x, gradients);
      layer.backward(ctx(), plan, storage, layer.forward(ctx(), plan, storage, x, x), x, gradients);
    });
  };
  const std::vector<std::string> kernels = kernels_with(2);
  EXPECT_EQ(kernels_with(4).size(), kernels.size());
  // x's norm twice and the queries' in both forms, and the latent's without a cache.
  const auto is_fused = [](const std::string& name) {
    return name == "rms_norm_fp8" || name == "rms_norm_amax";
  };
  EXPECT_EQ(std::ranges::count_if(kernels, is_fused), 7);
}

TEST_P(ExpandedLatents, ASteadyStepTakesNothingFromTheHeap) {
  LatentAttention::Gradients gradients;
  LatentAttention layer = aligned_layer(kDelayed, 2, gradients);
  const Tensor x = random(bf16, {4, 32}, 10);
  const SequencePlan plan = SequencePlan::uniform(ctx(), 1, 4);
  const auto step = [&] {
    layer.backward(ctx(), plan, layer.forward(ctx(), plan, x, x), x, gradients);
  };
  step();
  const std::int64_t allocations = heap_allocations();
  const std::int64_t waits = ctx().stats().host_synchronizations;
  step();
  const std::int64_t taken = heap_allocations() - allocations;
  EXPECT_TRUE(ctx().device().is_cuda() || taken == 0) << taken;  // a driver uses the heap
  EXPECT_EQ(ctx().stats().host_synchronizations, waits);
}

TEST_P(ExpandedLatents, AnInputNormEqualsASeparateOne) {
  for (const bool low_rank : {true, false}) {
    const Parameters parameters(ctx(), low_rank, f32);
    const Tensor gain = random(f32, {Sizes::kWidth}, 20);
    LatentAttention plain(ctx(), kCurrent, "mla", parameters.weights(), kExpands);
    const Tensor x = tokens(bf16, 10);
    const Tensor normed = poisoned(bf16, x.shape());
    const Tensor dx = tokens(bf16, 11);
    const Tensor d_gain = poisoned(f32, gain.shape());
    const Parameters expected(ctx(), low_rank, f32, NAN);
    rms_norm(ctx(), x, gain, normed);
    const std::vector<float> y = train(plain, normed, dx, expected.gradients(false))[0];
    rms_norm_backward(ctx(), x, gain, dx, {dx, d_gain});

    LatentAttention::Weights weights = parameters.weights();
    weights.input_norm = gain;
    LatentAttention fused(ctx(), kCurrent, "mla", weights, kExpands);
    const Parameters got(ctx(), low_rank, f32, NAN);
    const Tensor fused_d_gain = poisoned(f32, gain.shape());
    LatentAttention::Gradients gradients = got.gradients(false);
    gradients.input_norm = fused_d_gain;
    EXPECT_EQ(train(fused, x, tokens(bf16, 11), gradients), (std::array{y, floats(dx)}));
    EXPECT_EQ(floats(fused_d_gain), floats(d_gain));
    EXPECT_EQ(floats(got.all[kKvDown]), floats(expected.all[kKvDown]));
    EXPECT_EQ(floats(got.all[kQ]), floats(expected.all[kQ]));
  }
}

TEST_P(ExpandedLatents, YarnMultipliesOnlyTheDefaultScale) {
  const Parameters parameters(ctx(), true, f32);
  const auto evaluate = [&](double mscale_all_dim, std::optional<float> scale) {
    const Yarn yarn{.factor = 40,
                    .original_length = 16,
                    .mscale_all_dim = mscale_all_dim,
                    .attention_factor = 1.2};
    const Tensor x = tokens(f32, 10);
    LatentAttention(ctx(), kNone, "mla", parameters.weights(),
                    {Sizes::kHeads, scale, RopeOptions{.yarn = yarn}, 1e-6f, false, true})
        .evaluate(ctx(), SequencePlan(ctx(), offsets_), x, x);
    return floats(x);
  };
  const float plain = 1 / std::sqrt(float{Sizes::kPlain + Sizes::kPositional});
  const float magnitude = 1 + 0.07f * std::log(40.0f);
  EXPECT_TRUE(is_close(evaluate(0.7, {}), evaluate(0, plain * magnitude * magnitude),
                       layer_tolerance(f32)));
  EXPECT_EQ(evaluate(0.7, plain), evaluate(0, {}));
}

// The file is from a release whose layer had no `expands`, after two steps.
TEST_P(ExpandedLatents, StateWithoutKvUpLoadsWhole) {
  const TensorFile old = TensorFile::load("fixtures/latent_state_v1.safetensors");
  const Parameters parameters(ctx(), true, f32);
  const LayerRecipe recipe{.scaling = Scaling::delayed, .amax_history_len = 4};
  LatentAttention cached(ctx(), recipe, "mla", parameters.weights(), {.heads = Sizes::kHeads});
  StepHooks cached_hooks(ctx(), {&cached});
  cached_hooks.load(ctx(), old);
  TensorFile again;
  cached_hooks.save(ctx(), again);
  EXPECT_EQ(again.serialize(), old.serialize());

  LatentAttention layer(ctx(), recipe, "mla", parameters.weights(), kExpands);
  StepHooks hooks(ctx(), {&layer});
  const ScalingState& kv_up = layer.linears().back()->scaling();
  train(layer, tokens(f32, 10), tokens(f32, 11), {});
  hooks.after_step(ctx());
  const ScalingSnapshot trained = kv_up.read(ctx());
  TensorFile whole;
  hooks.save(ctx(), whole);
  EXPECT_TRUE(hooks.load(ctx(), old).missing.empty());
  for (std::size_t i = 0; i < cached.linears().size(); ++i) {
    EXPECT_EQ(layer.linears()[i]->scaling().read(ctx()),
              cached.linears()[i]->scaling().read(ctx()));
  }
  ScalingSnapshot fresh = initial_snapshot(recipe);
  fresh.step = 2;
  EXPECT_EQ(kv_up.read(ctx()), fresh);
  hooks.load(ctx(), whole);
  EXPECT_EQ(kv_up.read(ctx()), trained);

  LatentAttention other(ctx(), recipe, "other", parameters.weights(), kExpands);
  EXPECT_EQ(StepHooks(ctx(), {&other}).load(ctx(), old, {.partial = true}).missing.size(), 5u);
}

TEST_P(ExpandedLatents, NoTokensGiveZeroGradients) {
  const Parameters parameters(ctx(), true, f32);
  LatentAttention layer(ctx(), kDelayed, "mla", parameters.weights(), kExpands);
  const SequencePlan plan = SequencePlan::uniform(ctx(), 2, 0);
  const Tensor none(ctx(), bf16, {0, Sizes::kWidth});
  const Parameters gradients(ctx(), true, f32, NAN);
  layer.backward(ctx(), plan, layer.forward(ctx(), plan, none, none), none,
                 gradients.gradients(false, none));
  for (const Tensor& gradient : gradients.all) {
    EXPECT_EQ(floats(gradient), std::vector<float>(gradient.elements(), 0.0f));
  }
}

TEST_P(ExpandedLatents, RefusalsChangeNoState) {
  Rig rig(ctx(), kDelayed);
  const SequencePlan plan = SequencePlan::uniform(ctx(), 1, 7);
  EXPECT_REFUSED(rig.layer.forward(ctx(), plan, rig.x, rig.y), "mla", "expands");

  rig.layer = LatentAttention(ctx(), kDelayed, "mla", rig.parameters.weights(), kExpands);
  const LatentAttention::Saved saved = rig.layer.forward(ctx(), plan, rig.x, rig.y);
  const LatentAttention::Saved cached =
      rig.layer.forward(ctx(), rig.plan, rig.storage, rig.x, rig.y);
  const std::vector<ScalingSnapshot> before = rig.state(ctx());
  const SequencePlan other = SequencePlan::uniform(ctx(), 7, 1);
  EXPECT_REFUSED(rig.layer.forward(ctx(), plan, rig.x.slice(0, 0, 6), rig.y), "7 tokens");
  EXPECT_REFUSED(rig.layer.backward(ctx(), other, saved, rig.dy, {}), "plan", "forward");
  EXPECT_REFUSED(rig.layer.backward(ctx(), plan, cached, rig.dy, {}), "plan", "forward");
  EXPECT_REFUSED(rig.layer.backward(ctx(), rig.plan, rig.storage, saved, rig.dy, {}), "plan");
  EXPECT_REFUSED(rig.layer.backward(ctx(), plan, saved, rig.dy, {.cache = rig.storage}),
                 "gradients.cache");
  EXPECT_REFUSED(rig.layer.backward(ctx(), plan, saved, rig.dy, {.input_norm = rig.y.select(0, 0)}),
                 "gradients.input_norm");
  rig.layer.linears().back()->weights_changed();
  EXPECT_REFUSED(rig.layer.backward(ctx(), plan, saved, rig.dy, {}), "saved");
  EXPECT_EQ(rig.state(ctx()), before);

  LatentAttention::Weights weights = rig.parameters.weights();
  weights.input_norm = weights.kv_norm;
  EXPECT_REFUSED(LatentAttention(ctx(), kNone, "mla", weights, kExpands), "weights.input_norm");
  const Tensor kv_up(ctx(), f32, {Sizes::kHeads * (Sizes::kPlain + 257), Sizes::kLatent});
  const Tensor out(ctx(), f32, {Sizes::kWidth, Sizes::kHeads * 257});
  weights = rig.parameters.weights();
  weights.kv_up = kv_up;
  weights.out = out;
  EXPECT_REFUSED(LatentAttention(ctx(), kNone, "mla", weights, kExpands), "expands", "257");
}

}  // namespace
}  // namespace amaxis::test::latent_layer
