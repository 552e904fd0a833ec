#include "amaxis/optim_hooks/saved_state.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "amaxis/core/copy.h"
#include "amaxis/core/internal/check.h"
#include "amaxis/core/internal/fail.h"
#include "amaxis/core/internal/json.h"
#include "amaxis/core/internal/product_choices.h"
#include "amaxis/core/product_tuning.h"
#include "amaxis/layers/internal/load_balance.h"
#include "amaxis/optim_hooks/internal/adapt_snapshot.h"
#include "amaxis/optim_hooks/internal/state_format.h"
#include "amaxis/optim_hooks/internal/weight_states.h"

namespace amaxis {
namespace {

struct FoundLayer {
  SavedLayer saved;
  const TensorFile* file;
};

void check_layers(const Context& ctx, std::string_view call, ScaledWeights layers) {
  std::set<std::string_view> names;
  for (ScaledWeight* layer : layers) {
    if (layer == nullptr) Check(ctx, call).refuse("layers", "a layer", "a null pointer");
    const Check check(ctx, call, layer->name());
    if (!names.insert(layer->name()).second) check.refuse("two layers have this name");
    const Device device = layer->scaling().device();
    if (device != ctx.device()) check.refuse("ctx", to_string(device), to_string(ctx.device()));
  }
}

std::map<std::string, FoundLayer> read_files(std::span<const TensorFile> files,
                                             const LoadOptions& options) {
  std::map<std::string, FoundLayer> found;
  for (const TensorFile& file : files) {
    if (options.partial && !has_scaling_state(file)) continue;
    for (SavedLayer& saved : read_scaling_state(file)) {
      if (options.renamed.contains(saved.name)) saved.name = options.renamed.at(saved.name);
      const auto [earlier, is_new] = found.emplace(saved.name, FoundLayer{saved, &file});
      if (is_new) continue;
      fail("layer '{}' is in two files: {} and {}", printable(saved.name),
           origin_of(*earlier->second.file), origin_of(file));
    }
  }
  return found;
}

void add_fresh_siblings(ScaledWeights layers, std::map<std::string, FoundLayer>& found) {
  for (ScaledWeight* layer : layers) {
    const std::optional<std::string>& sibling = layer->older_sibling();
    if (!sibling || !found.contains(*sibling) || found.contains(layer->name())) continue;
    const FoundLayer& older = found.at(*sibling);
    const LayerRecipe& recipe = layer->scaling().recipe();
    SavedLayer fresh{layer->name(), recipe, initial_snapshot(recipe)};
    fresh.state.step = older.saved.state.step;
    found.emplace(layer->name(), FoundLayer{std::move(fresh), older.file});
  }
}

// Verified, so that adopting them cannot fail.
std::vector<std::string_view> product_choices_in(const std::set<const TensorFile*>& files) {
  std::vector<std::string_view> choices;
  for (const TensorFile* file : files) {
    const auto entry = file->metadata().find(kProductChoicesKey);
    if (entry == file->metadata().end()) continue;
    parse_choices(entry->second, origin_of(*file));
    choices.emplace_back(entry->second);
  }
  return choices;
}

std::string first_few(const std::vector<std::string>& names) {
  constexpr std::size_t kShown = 8;
  std::string list;
  for (std::size_t i = 0; i < std::min(names.size(), kShown); ++i) {
    list += fmt::format("{}'{}'", i == 0 ? "" : ", ", printable(names[i]));
  }
  return names.size() > kShown ? fmt::format("{} and {} more", list, names.size() - kShown) : list;
}

[[noreturn]] void refuse_mismatch(std::span<const TensorFile> files, const LoadReport& report) {
  std::string message;
  for (const TensorFile& file : files) {
    message.append(message.empty() ? "" : ", ").append(origin_of(file));
  }
  message += ": the saved layers are not the model's";
  if (!report.missing.empty()) message += "; missing: " + first_few(report.missing);
  if (!report.unknown.empty()) message += "; unknown: " + first_few(report.unknown);
  fail("{}; a partial load would take the rest", message);
}

SavedLayer saved_layer_of(Context& ctx, ScaledWeight& layer) {
  std::vector<ScalingSnapshot> states = layer.scaling().read_all(ctx);
  SavedLayer saved{layer.name(), layer.scaling().recipe(), states.front()};
  if (layer.scaling().experts() > 0) saved.experts = std::move(states);
  if (const LoadBalance* const balance = layer.load_balance()) {
    saved.choice_bias = to_floats(ctx, balance->choice_bias);
    saved.loads = to_floats(ctx, balance->loads);
  }
  return saved;
}

void check_same_experts(ScaledWeight& layer, const FoundLayer& found) {
  const auto refuse = [&](const std::string& saved, const std::string& own) {
    fail("{}: layer '{}' was saved with {}, but the model's has {}", origin_of(*found.file),
         printable(layer.name()), saved, own);
  };
  const auto experts = [](std::int64_t count) {
    return count == 0 ? "no experts" : fmt::format("{} expert{}", count, count == 1 ? "" : "s");
  };
  const auto bias = [](bool present) { return present ? "a Moe's choice bias" : "no choice bias"; };

  const std::int64_t saved_experts = std::ssize(found.saved.experts);
  if (saved_experts != layer.scaling().experts()) {
    refuse(experts(saved_experts), experts(layer.scaling().experts()));
  }
  const bool has_bias = layer.load_balance() != nullptr;
  if (found.saved.choice_bias.empty() == has_bias) refuse(bias(!has_bias), bias(has_bias));
}

// What a load will write to one layer, verified.
class PreparedLoad {
 public:
  PreparedLoad(ScaledWeight& layer, FoundLayer& found) : layer_(&layer) {
    check_same_experts(layer, found);
    const LayerRecipe& recipe = layer.scaling().recipe();
    for (const ScalingSnapshot& state : found.saved.states()) {
      states_.push_back(adapt_snapshot(state, found.saved.recipe, recipe));
      validate(states_.back(), recipe);
    }
    choice_bias_ = std::move(found.saved.choice_bias);
    loads_ = std::move(found.saved.loads);
  }

  void write(Context& ctx) const {
    layer_->scaling().write_all(ctx, states_);
    const LoadBalance* const balance = layer_->load_balance();
    if (balance == nullptr) return;
    const auto upload = [&](const std::vector<float>& values, const TensorView& to) {
      copy(ctx, TensorView(values.data(), DType::f32, Device::cpu(), to.shape()), to);
    };
    upload(choice_bias_, balance->choice_bias);
    upload(loads_, balance->loads);
  }

 private:
  ScaledWeight* layer_;
  std::vector<ScalingSnapshot> states_;
  std::vector<float> choice_bias_;
  std::vector<float> loads_;
};

}  // namespace

void save_states(Context& ctx, ScaledWeights layers, TensorFile& file) {
  check_layers(ctx, "save_scaling_state", layers);
  std::vector<SavedLayer> saved;
  saved.reserve(layers.size());
  for (ScaledWeight* layer : layers) {
    saved.push_back(saved_layer_of(ctx, *layer));
  }
  write_scaling_state(saved, file);
  if (std::string choices = product_choices(ctx); !choices.empty()) {
    file.metadata()[kProductChoicesKey] = std::move(choices);
  }
}

LoadReport load_states(Context& ctx, ScaledWeights layers, std::span<const TensorFile> files,
                       const LoadOptions& options) {
  check_layers(ctx, "load_scaling_state", layers);
  if (files.empty()) Check(ctx, "load_scaling_state").refuse("files", "one or more", "none");
  std::map<std::string, FoundLayer> found = read_files(files, options);
  add_fresh_siblings(layers, found);

  // Whatever can be refused comes before the first write.
  LoadReport report;
  std::vector<PreparedLoad> prepared;
  std::set<const TensorFile*> own_files;  // another stage's file has another GPU's choices
  for (ScaledWeight* layer : layers) {
    if (const auto entry = found.extract(layer->name())) {
      prepared.emplace_back(*layer, entry.mapped());
      own_files.insert(entry.mapped().file);
    } else {
      report.missing.push_back(layer->name());
    }
  }
  for (const auto& [name, unused] : found)
    report.unknown.push_back(name);
  const bool complete = report.missing.empty() && report.unknown.empty();
  if (!complete && !options.partial) refuse_mismatch(files, report);
  const std::vector<std::string_view> choices = product_choices_in(own_files);

  for (const PreparedLoad& load : prepared) {
    load.write(ctx);
  }
  // A load comes with new weights, also for the layers that have no saved state.
  for (ScaledWeight* layer : layers) {
    layer->weights_changed();
  }
  for (const std::string_view text : choices) {
    adopt_product_choices(ctx, text);
  }
  return report;
}

void save_scaling_state(Context& ctx, std::span<Linear* const> layers, TensorFile& file) {
  save_states(ctx, scaled_weights_of(layers), file);
}

LoadReport load_scaling_state(Context& ctx, std::span<Linear* const> layers,
                              std::span<const TensorFile> files, const LoadOptions& options) {
  return load_states(ctx, scaled_weights_of(layers), files, options);
}

void save_scaling_state(Context& ctx, Layer& layer, TensorFile& file) {
  save_states(ctx, layer.scaled_weights(), file);
}

LoadReport load_scaling_state(Context& ctx, Layer& layer, std::span<const TensorFile> files,
                              const LoadOptions& options) {
  return load_states(ctx, layer.scaled_weights(), files, options);
}

}  // namespace amaxis
