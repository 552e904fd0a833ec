#include "amaxis/optim_hooks/saved_state.h"

#include <cmath>

#include "amaxis/core/copy.h"
#include "amaxis/fp8/advance.h"
#include "support/device_test.h"
#include "support/scratch_folder.h"

namespace amaxis::test {
namespace {

constexpr std::int64_t kTokens = 4;
constexpr std::int64_t kWidth = 16;
constexpr LayerRecipe kDelayed{.scaling = Scaling::delayed};

Tensor random_matrix(Context& ctx, std::int64_t rows, std::uint32_t seed, float deviation) {
  return from_floats(ctx, random_values(rows * kWidth, seed, deviation), DType::f32,
                     {rows, kWidth});
}

// One layer, and the least of a loop around it.
struct Model {
  Model(Context& context, const LayerRecipe& recipe, const std::string& name = "up")
      : ctx(context),
        weight(random_matrix(ctx, kWidth, 0, 0.1f)),
        layer(ctx, recipe, name, weight),
        group(ctx, {&layer.scaling()}) {}

  // Returns y, dx and dW. The inputs' sizes vary, so that results depend on the history.
  std::vector<float> microbatch(std::uint32_t seed) {
    const Tensor x = random_matrix(ctx, kTokens, seed, 1.0f + seed * 7 % 5);
    const Tensor dy = random_matrix(ctx, kTokens, seed + 100, 1e-3f * (1 + seed % 3));
    const Tensor results(ctx, DType::f32, {2 * kTokens + kWidth, kWidth});
    const Linear::Saved saved = layer.forward(ctx, x, results.slice(0, 0, kTokens));
    layer.backward(ctx, saved, dy,
                   {.input = results.slice(0, kTokens, 2 * kTokens),
                    .weight = results.slice(0, 2 * kTokens, results.size(0))});
    return to_floats(ctx, results);
  }

  void advance() {
    delayed_advance(ctx, group);
    layer.refresh_weight(ctx);
  }

  std::vector<float> train(std::uint32_t first_step, std::uint32_t last_step) {
    std::vector<float> all;
    for (std::uint32_t step = first_step; step <= last_step; ++step) {
      for (const float value : microbatch(step))
        all.push_back(value);
      advance();
    }
    return all;
  }

  TensorFile save() {
    TensorFile file;
    save_scaling_state(ctx, layer.linears(), file);
    return file;
  }
  void load(const TensorFile& file) { load_scaling_state(ctx, layer.linears(), {&file, 1}); }
  ScalingSnapshot state() const { return layer.scaling().read(ctx); }

  Context& ctx;
  Tensor weight;
  Linear layer;
  ScalingGroup group;
};

using Layers = std::vector<Linear*>;
using Files = std::vector<TensorFile>;
using Names = std::vector<std::string>;

class SavedState : public DeviceTest {};
AMAXIS_ON_EVERY_DEVICE(SavedState);

TEST_P(SavedState, ALayerMayHaveBeenRenamed) {
  Model saved(ctx(), kDelayed, "old");
  saved.train(1, 2);
  const Files files = {saved.save()};
  Model model(ctx(), kDelayed, "new");
  load_scaling_state(ctx(), model.layer, files, {.renamed = {{"old", "new"}}});
  EXPECT_EQ(model.state(), saved.state());
}

TEST_P(SavedState, TenStepsEqualFiveSaveLoadFive) {
  const ScratchFolder folder;
  for (const LayerRecipe& recipe :
       {kDelayed, LayerRecipe{.scaling = Scaling::current}, LayerRecipe{.scaling = Scaling::none},
        LayerRecipe{.scaling = Scaling::mxfp8},
        LayerRecipe{.scaling = Scaling::delayed, .amax_history_len = 2, .scaling_interval = 3}}) {
    SCOPED_TRACE(to_json(recipe));
    Model whole(ctx(), recipe);
    whole.train(1, 5);
    whole.save().save(folder / "state");
    Model resumed(ctx(), recipe);
    resumed.load(TensorFile::load(folder / "state"));
    EXPECT_TRUE(is_identical(resumed.train(6, 10), whole.train(6, 10)));
    EXPECT_EQ(resumed.state(), whole.state());
    EXPECT_EQ(resumed.state().step, 10);
  }
}

TEST_P(SavedState, ALoadInMidStepKeepsObservationsAndRecastsTheWeight) {
  Model whole(ctx(), kDelayed);
  whole.train(1, 2);
  whole.microbatch(4);
  Model used(ctx(), {.scaling = Scaling::delayed});
  ScalingSnapshot other = whole.state();
  other.scales[1] *= 0.3f;
  used.layer.scaling().write(ctx(), other);
  used.microbatch(9);  // caches a weight that was cast with another scale

  used.load(whole.save());
  EXPECT_GT(used.state().pending[0], 0);
  EXPECT_TRUE(is_identical(used.train(5, 6), whole.train(5, 6)));
  EXPECT_EQ(used.state(), whole.state());
}

TEST_P(SavedState, Observe1To8AndLoadWithAHistoryOf4) {
  Model before(ctx(), kDelayed);
  const Tensor y(ctx(), DType::f32, {1, kWidth});
  for (int amax = 1; amax <= 8; ++amax) {
    const Tensor x = tensor(std::vector<float>(kWidth, amax), DType::f32, {1, kWidth});
    (void)before.layer.forward(ctx(), x, y);
    before.advance();
  }
  Model after(ctx(), {.scaling = Scaling::delayed, .amax_history_len = 4});
  after.load(before.save());
  std::vector<float> history = after.state().history;
  history.resize(8);  // the input's
  EXPECT_EQ(history, (std::vector<float>{8, 0, 7, 0, 6, 0, 5, 0}));
}

TEST_P(SavedState, AnotherFormatAndMarginGiveTheScalesOfARunThatAlwaysHadThem) {
  const LayerRecipe changed{
      .scaling = Scaling::delayed, .formats = {DType::e5m2, DType::e4m3, DType::e4m3}, .margin = 2};
  Model before(ctx(), kDelayed);
  Model always(ctx(), changed);
  Model after(ctx(), changed);
  before.train(1, 3);
  always.train(1, 3);
  after.load(before.save());
  EXPECT_EQ(after.state(), always.state());
  EXPECT_NE(after.state().scales, before.state().scales);
}

TEST_P(SavedState, MovesToTheCpuAndBack) {
  Context cpu(Device::cpu());
  Model here(ctx(), kDelayed);
  Model there(cpu, kDelayed);
  here.train(1, 2);
  there.load(here.save());
  here.train(3, 4);
  there.train(3, 4);
  EXPECT_EQ(there.save().serialize(), here.save().serialize());
  there.train(5, 5);
  here.load(there.save());
  EXPECT_EQ(here.state(), there.state());
}

TEST_P(SavedState, LoadsFromSeveralFilesButNoLayerFromTwo) {
  Model a(ctx(), kDelayed, "a"), b(ctx(), kDelayed, "a.step");
  Model new_a(ctx(), kDelayed, "a"), new_b(ctx(), kDelayed, "a.step");
  a.train(1, 1);
  b.train(1, 2);
  const Layers layers = {&new_a.layer, &new_b.layer};
  EXPECT_REFUSED(load_scaling_state(ctx(), layers, Files{a.save(), b.save(), a.save()}), "'a'",
                 "two files");
  EXPECT_EQ(new_a.state(), initial_snapshot(kDelayed));
  load_scaling_state(ctx(), layers, Files{b.save(), a.save()});
  EXPECT_EQ(new_a.state(), a.state());
  EXPECT_EQ(new_b.state(), b.state());
}

TEST_P(SavedState, SavingAddsToAFileAndReplacesByName) {
  Model a(ctx(), kDelayed, "a"), b(ctx(), kDelayed, "b");
  TensorFile file = b.save();
  file.put(ctx(), "b.weight", b.weight);
  save_scaling_state(ctx(), a.layer.linears(), file);
  b.train(1, 1);
  save_scaling_state(ctx(), b.layer.linears(), file);
  const std::vector<SavedLayer> layers = read_scaling_state(file);
  ASSERT_EQ(layers.size(), 2);
  EXPECT_EQ(layers[0].state, b.state());
  EXPECT_EQ(layers[1].name, "a");
  EXPECT_TRUE(file.contains("b.weight"));
}

TEST_P(SavedState, OtherLayersAreRefusedUnlessTheLoadIsPartial) {
  Model kept(ctx(), kDelayed, "kept"), dropped(ctx(), kDelayed, "dropped");
  Model new_kept(ctx(), kDelayed, "kept"), added(ctx(), kDelayed, "added");
  kept.train(1, 1);
  const Files files = {kept.save(), dropped.save()};
  const Layers layers = {&new_kept.layer, &added.layer};
  EXPECT_REFUSED(load_scaling_state(ctx(), layers, files), "missing: 'added'",
                 "unknown: 'dropped'");
  EXPECT_EQ(new_kept.state(), initial_snapshot(kDelayed));

  const LoadReport report = load_scaling_state(ctx(), layers, files, {.partial = true});
  EXPECT_EQ(report.missing, Names{"added"});
  EXPECT_EQ(report.unknown, Names{"dropped"});
  EXPECT_EQ(new_kept.state(), kept.state());
  EXPECT_EQ(added.state(), initial_snapshot(kDelayed));
}

TEST_P(SavedState, APartialLoadRecastsTheWeightsOfMissingLayersToo) {
  const Tensor one = tensor({1}, DType::f32, {1, 1});
  const Tensor weight = tensor({5}, DType::f32, {1, 1});
  const Tensor y(ctx(), DType::f32, {1, 1});
  Linear a(ctx(), LayerRecipe{}, "a", weight), b(ctx(), LayerRecipe{}, "b", weight);
  const Layers layers = {&a, &b};
  for (Linear* layer : layers)
    layer->evaluate(ctx(), one, y);
  Files files(1);
  save_scaling_state(ctx(), a.linears(), files[0]);
  copy(ctx(), one, weight);
  load_scaling_state(ctx(), layers, files, {.partial = true});
  for (Linear* layer : layers) {
    layer->evaluate(ctx(), one, y);
    EXPECT_FLOAT_EQ(floats(y)[0], 1) << layer->name();
  }
}

TEST_P(SavedState, APartialLoadTakesFilesWithNoScalingState) {
  Model a(ctx(), kDelayed, "a"), b(ctx(), kDelayed, "b");
  const Layers layers = {&a.layer, &b.layer};
  Files files(1);
  files[0].put(ctx(), "a.weight", a.weight);
  EXPECT_REFUSED(load_scaling_state(ctx(), layers, files), "no amaxis scaling state");
  const LoadReport report = load_scaling_state(ctx(), layers, files, {.partial = true});
  EXPECT_EQ(report.missing, (Names{"a", "b"}));
  EXPECT_EQ(report.unknown, Names{});
  files.push_back(a.save());
  EXPECT_EQ(load_scaling_state(ctx(), layers, files, {.partial = true}).missing, Names{"b"});
  files[1].metadata().clear();
  EXPECT_REFUSED(load_scaling_state(ctx(), layers, files, {.partial = true}), "incomplete");
}

// An amax of 448 gives a scale of 1, which is also the initial one.
TEST_P(SavedState, LeavingFirstStepUnitGivesTheStateOfARunThatNeverHadIt) {
  const Tensor y(ctx(), DType::f32, {1, kWidth});
  for (const LayerRecipe& current :
       {kDelayed, LayerRecipe{.scaling = Scaling::delayed, .power_of_two_scale = true},
        LayerRecipe{.scaling = Scaling::delayed, .amax_compute_algo = AmaxComputeAlgo::most_recent},
        LayerRecipe{.scaling = Scaling::delayed, .scaling_interval = 2},
        LayerRecipe{.scaling = Scaling::delayed, .on_bad_amax = OnBadAmax::reset}}) {
    LayerRecipe unit = current;
    unit.first_step = FirstStep::unit;
    for (const std::vector<float>& amaxes :
         {std::vector<float>{448, NAN}, {300, NAN}, {0, 448}, {NAN, 448}}) {
      Model before(ctx(), unit), always(ctx(), current), after(ctx(), current);
      for (const float amax : amaxes) {
        const Tensor x = tensor(std::vector<float>(kWidth, amax), DType::f32, {1, kWidth});
        for (Model* model : {&before, &always}) {
          (void)model->layer.forward(ctx(), x, y);
          model->advance();
        }
        after.load(before.save());
        EXPECT_EQ(after.state(), always.state()) << amaxes[0] << ", " << amax << to_json(current);
      }
    }
  }
}

TEST_P(SavedState, ErrorsEscapeControlCharactersInNamesAndPaths) {
  const std::string name = "caf\u00E9\x1b[2J\n\xC2\x9B";
  const std::string shown = "caf\u00E9\\x1b[2J\\x0a\\xc2\\x9b";
  Model a(ctx(), kDelayed, name);
  TensorFile file;
  EXPECT_REFUSED(save_scaling_state(ctx(), Layers{&a.layer, &a.layer}, file), shown);
  EXPECT_REFUSED(Recipe::load(name), shown);
}

TEST_P(SavedState, OneDamagedFileLoadsNothingEvenInPart) {
  Model a(ctx(), kDelayed, "a"), b(ctx(), kDelayed, "b");
  Files files = {a.save(), b.save()};
  files[1].put(ctx(), "amaxis.scaling.b.scales", tensor({1, 1, 2}, DType::f32, {3}));
  a.train(1, 1);
  EXPECT_REFUSED(load_scaling_state(ctx(), Layers{&a.layer, &b.layer}, files, {.partial = true}),
                 "checksum");
  EXPECT_EQ(a.state().step, 1);
}

TEST_P(SavedState, RefusedLayersLeaveTheFileAsItWas) {
  Model a(ctx(), kDelayed, "a"), twin(ctx(), kDelayed, "a"), not_text(ctx(), kDelayed, "\xFF");
  TensorFile file;
  EXPECT_REFUSED(save_scaling_state(ctx(), Layers{&a.layer, &twin.layer}, file), "'a'", "two");
  EXPECT_REFUSED(save_scaling_state(ctx(), Layers{&a.layer, nullptr}, file), "null");
  EXPECT_REFUSED(save_scaling_state(ctx(), Layers{&a.layer, &not_text.layer}, file), "UTF-8");
  EXPECT_EQ(file.serialize(), TensorFile().serialize());
  EXPECT_REFUSED(load_scaling_state(ctx(), a.layer.linears(), {}), "files");
}

}  // namespace
}  // namespace amaxis::test
