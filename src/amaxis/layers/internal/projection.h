#pragma once

// What Linear and GroupedLinear know on the host: whether the weight's cast is current, whether a
// saved pass still belongs to it, and whether anything advances the scales.

#include <functional>
#include <mutex>
#include <optional>
#include <utility>

#include "amaxis/core/internal/check.h"
#include "amaxis/core/internal/destination.h"
#include "amaxis/core/internal/kept_memory.h"
#include "amaxis/fp8/internal/known_priming.h"
#include "amaxis/fp8/internal/state_access.h"
#include "amaxis/layers/internal/linear_replay.h"
#include "amaxis/layers/internal/scaled_weight.h"

namespace amaxis {

/// The borrowed master tensors, validated.
struct Masters {
  /// `rank` is the weight's. Its leading axes merge into rows. It is in floats, or of type `codes`.
  Masters(const Check& check, int rank, const TensorView& weight_view, const TensorView& bias_view,
          std::optional<DType> codes = {});

  std::int64_t outputs() const { return weight.size(-2); }
  std::int64_t inputs() const { return weight.size(-1); }

  /// Refuses a result of another shape, or one that overlaps these.
  Destination check_result(const Check& check, std::string_view argument, const Output& output,
                           const Shape& shape) const;

  TensorView weight;
  TensorView bias;
  KeptMemory kept;
  Matrix weight_rows;
  Matrix bias_row;
};

/// Names become keys of saved state and lines of reports.
std::string checked_layer_name(const char* class_name, std::string name);

/// `Products` has a `state`, a `weight_cache`, a `health` probe and an `observes` flag. It is made
/// from a context, a check, a recipe, the masters and its `Options`.
template <typename Products>
struct Projection : ScaledWeight {
  using Options = typename Products::Options;

  Projection(Context& ctx, const char* class_name, const Recipe& given_recipe,
             std::string given_name, const TensorView& weight, const TensorView& bias,
             const Options& given_options)
      : layer_name(checked_layer_name(class_name, std::move(given_name))),
        whole_recipe(given_recipe),
        options(given_options),
        masters(Check(ctx, class_name, layer_name), Products::kWeightRank, weight, bias),
        products(ctx, Check(ctx, class_name, layer_name), whole_recipe.resolve(layer_name), masters,
                 options),
        replay(ctx, {layer_name, products.state, products.weight_cache, products.health,
                     products.observes, masters.bias_row, *version, steps}) {
    name_the_state();
    steps.watch(weight);
    steps.join(ctx);
  }

  const std::string& name() const final { return layer_name; }
  const Recipe& recipe() const final { return whole_recipe; }
  const TensorView& master() const final { return masters.weight; }
  ScalingState& scaling() final { return products.state; }
  HealthProbe& health() final { return products.health; }

  void weights_changed() final {
    const std::scoped_lock turn(mutex);
    replay.note_weights_changed();
    steps.settle();
    products.weight_cache.mark_stale();
    has_cast_shard = false;
    ++*version;
  }

  void release() final {
    const std::scoped_lock turn(mutex);
    products.weight_cache.release();
    masters.kept = {};
    released = true;
  }
  bool is_released() const final { return released; }

  void recast(Context& ctx, CastBatch& batch, const AmaxHint& hint) final {
    // For weights that are known to have been edited, an amax pass is cheaper than a second cast.
    refresh_weight(ctx, &batch, products.weight_cache.is_fresh() ? hint : AmaxHint{});
  }

  void refresh_weight(Context& ctx, CastBatch* batch, const AmaxHint& hint) {
    const auto check = begin(ctx, "refresh_weight");
    weights_changed();
    steps.is_refreshed_by_loop = true;
    if (!released && !is_gathered())
      products.weight_cache.refresh(ctx, products.state, batch, hint);
  }

  void weights_replaced(Context& ctx) {
    const auto check = begin(ctx, "weights_replaced");
    products.state.reset(ctx, Role::weight);
    weights_changed();
  }

  void name_the_state() const {
    ScalingStateAccess::known_priming(products.state)->owner = "layer '" + layer_name + "'";
  }

  /// A call's checks, which also hold the layer for its thread.
  struct Call : Check {
    std::unique_lock<std::recursive_mutex> turn;
  };

  Call begin(const Context& ctx, std::string_view call) {
    Call check{Check(ctx, call, layer_name), std::unique_lock(mutex)};
    if (ctx.device() != masters.weight.device()) {
      check.refuse("ctx", "a context on the layer's device, " + to_string(masters.weight.device()),
                   "one on " + to_string(ctx.device()));
    }
    steps.join(ctx);
    replay.note_call(ctx, /*measurable=*/call == "forward" || call == "backward");
    return check;
  }

  /// Whether the master is the codes that `Linear::cast_shard` made on all ranks.
  bool is_gathered() const { return is_fp8(masters.weight.dtype()); }

  void require_weight(const Check& check) const {
    if (released) check.refuse(kReleased);
    if (is_gathered() && !has_cast_shard) {
      check.refuse("the weight has changed since its codes were gathered; call cast_shard again");
    }
  }

  /// In a loop that calls after_step, this finds nothing to do.
  void follow_optimizer(const Check& check, bool training) {
    require_weight(check);
    const bool awaits_advance =
        training && products.observes && products.state.recipe().scaling == Scaling::delayed;
    steps.note_advances(ScalingStateAccess::known_priming(products.state)->advances);
    if (awaits_advance && steps.advance_is_overdue()) check.refuse(OptimizerSteps::kNeverAdvanced);
    if (awaits_advance && !steps.at_observation) steps.at_observation = steps.count();
    if (training && !awaits_advance) steps.at_observation.reset();

    replay.note_forward(awaits_advance);
    if (steps.cast_is_behind()) {
      steps.at_cast = steps.count();
      products.weight_cache.mark_stale();
      ++*version;
    }
    const bool may_be_behind = steps.take_checked_gradient(awaits_advance);
    if (may_be_behind || steps.cannot_be_counted()) products.weight_cache.mark_stale();
  }

  /// AdamW's steps on the weights that a backward pass reads where they are, and not from a cast.
  std::int64_t writes_in_place(DType activations) const {
    const bool reads_master = products.weight_cache.reads_master(activations);
    return (reads_master ? steps.count() : 0) + (writes_to_owner ? writes_to_owner() : 0);
  }

  PassStamp stamp(DType activations) const {
    return {version, *version, writes_in_place(activations), activations};
  }

  bool accepts(const PassStamp& saved) const {
    return saved.layer_version == version && saved.version == *version &&
           saved.writes_in_place == writes_in_place(saved.activations);
  }

  void check_saved(const Check& check, const PassStamp& saved) const {
    if (accepts(saved)) return require_weight(check);
    if (!saved.layer_version) check.refuse("saved", "the result of forward", "an empty one");
    if (saved.layer_version != version) {
      check.refuse("saved", "the result of this layer's forward", "another layer's");
    }
    if (saved.version != *version) {
      check.refuse(
          "saved: the weight was refreshed after this forward; run backward before after_step, a "
          "forward that follows an optimizer step, loading state or changing the weights");
    }
    check.refuse("saved: AdamW has changed the weights since this forward; run backward first");
  }

  /// Does all of `rebind` that can fail, and returns the rest.
  [[nodiscard]] std::function<void()> prepare_rebind(Context& ctx, const TensorView& weight,
                                                     const TensorView& bias) {
    const Check check(ctx, "rebind", layer_name);
    check.input("weight", weight).shape(masters.weight.shape());
    std::optional<DType> codes;
    if (has_cast_shard && ctx.device() == products.state.device()) {
      codes = products.state.recipe().formats.weight;
    } else if (Products::kWeightRank == 2 && is_fp8(weight.dtype())) {
      check.refuse("weight", "floats, or codes from a cast_shard since the weight last changed",
                   to_string(weight.dtype()));
    }
    const Masters moved(check, Products::kWeightRank, weight, bias, codes);
    if (masters.bias) check.input("bias", bias);
    if (bias && !masters.bias) check.refuse("bias", "none, as before", "a tensor");

    steps.join(ctx);
    std::shared_ptr<Products> on_new_device;
    if (ctx.device() != products.state.device()) {
      on_new_device =
          std::make_shared<Products>(ctx, check, products.state.recipe(), moved, options);
      on_new_device->state.copy_from(ctx, products.state);
      on_new_device->observes = products.observes;
    }
    return [this, moved, on_new_device] {
      if (on_new_device) {
        products = std::move(*on_new_device);
        name_the_state();
        has_cast_shard = false;
        ++*version;
      }
      released = false;
      products.weight_cache.rebind(moved.weight_rows);
      masters = moved;
      steps.watch(moved.weight);
    };
  }

  std::string layer_name;
  Recipe whole_recipe;
  Options options;
  Masters masters;
  Products products;
  // Counts changes of the weight. Shared, so that a saved pass also identifies its layer by it.
  std::shared_ptr<std::int64_t> version = std::make_shared<std::int64_t>(0);
  bool released = false;
  bool has_cast_shard = false;
  OptimizerSteps steps;
  std::function<std::int64_t()> writes_to_owner;
  std::recursive_mutex mutex;  // threads with contexts of their own take turns
  LinearReplay replay;

 protected:
  ~Projection() = default;
};

}  // namespace amaxis
