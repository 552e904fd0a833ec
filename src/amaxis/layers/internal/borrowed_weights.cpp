#include "amaxis/layers/internal/borrowed_weights.h"

#include <algorithm>
#include <utility>

#include "amaxis/core/internal/fail.h"
#include "amaxis/layers/internal/grouped_linear_access.h"
#include "amaxis/layers/internal/linear_access.h"
#include "amaxis/layers/internal/scaled_weight.h"
#include "amaxis/ops/internal/arguments.h"

namespace amaxis {

void WeightRows::add_row(std::string_view name, TensorView& view) {
  rows_.push_back(
      {"weights." + std::string(name), "gradients." + std::string(name), &view, OptimizerSteps()});
  watched_.push_back({rows_.back().weight_name, view});
}

void WeightRows::adopt(std::span<const TensorView> views, KeptMemory kept) {
  for (std::size_t i = 0; i < rows_.size(); ++i) {
    *rows_[i].view = views[i];
    if (rows_[i].steps) rows_[i].steps->watch(views[i]);
  }
  kept_ = std::move(kept);
}

Linear& WeightRows::add_linear(Context& ctx, const Recipe& recipe, std::string name,
                               const TensorView* weight, const TensorView* bias) {
  Linear& linear = add_shared_linear(ctx, recipe, std::move(name), weight, bias);
  hand_over(weight, bias);
  return linear;
}

Linear& WeightRows::add_shared_linear(Context& ctx, const Recipe& recipe, std::string name,
                                      const TensorView* weight, const TensorView* bias) {
  Linear linear(ctx, recipe, std::move(name), *weight, bias != nullptr ? *bias : TensorView());
  LinearAccess::watch_owner(linear, [this] { return own_writes(); });
  if (first_weight_ == nullptr) first_weight_ = &LinearAccess::scaled_weight(linear);
  projections_.push_back({std::move(linear), weight, bias});
  return projections_.back().linear;
}

GroupedLinear& WeightRows::add_grouped(Context& ctx, const Recipe& recipe, std::string name,
                                       const TensorView* weight,
                                       const GroupedLinearOptions& options) {
  GroupedLinear layer(ctx, recipe, std::move(name), *weight, options);
  GroupedLinearAccess::watch_owner(layer, [this] { return own_writes(); });
  if (first_weight_ == nullptr) first_weight_ = layer.scaled_weights().front();
  experts_.push_back({std::move(layer), weight});
  hand_over(weight, nullptr);
  return experts_.back().layer;
}

void WeightRows::hand_over(const TensorView* weight, const TensorView* bias) {
  for (Row& row : rows_) {
    if (row.view == weight || row.view == bias) row.steps.reset();
  }
  std::vector<NamedTensor> rest;
  for (const NamedTensor& watched : watched_) {
    if (&watched.view != weight && &watched.view != bias) rest.push_back(watched);
  }
  watched_ = std::move(rest);
}

std::int64_t WeightRows::own_writes() const {
  std::int64_t writes = 0;
  for (const Row& row : rows_) {
    if (row.steps) writes += row.steps->count();
  }
  return writes;
}

std::vector<Linear*> WeightRows::linears() {
  std::vector<Linear*> all;
  all.reserve(projections_.size());
  for (Projection& projection : projections_) {
    all.push_back(&projection.linear);
  }
  return all;
}

void WeightRows::note_call(const Context& ctx, std::string_view layer) const {
  if (first_weight_ != nullptr && first_weight_->is_released()) {
    fail("layer '{}': {}", layer, ScaledWeight::kReleased);
  }
  watch_.note_call(ctx, layer, watched_);
  for (const Row& row : rows_) {
    if (row.steps && *row.view) row.steps->join(ctx);
  }
}

void WeightRows::check_spared_by(const Check& check, std::string_view name,
                                 const TensorView& result) const {
  for (const Row& row : rows_) {
    check.apart(name, result, "a weight", *row.view);
  }
}

void WeightRows::check_rows(const Check& check, std::span<const Output> gradients,
                            const TensorView& dy, const Output& dx,
                            std::initializer_list<NamedTensor> others) const {
  check.all_apart({{"gradients.input", dx.tensor}}, others);
  check.all_apart({{"dy", dy}}, others);
  check_spared_by(check, "gradients.input", dx.tensor);
  for (std::size_t own = 0; own < rows_.size(); ++own) {
    if (!gradients[own]) continue;
    const std::string& name = rows_[own].gradient_name;
    const TensorView& weight = *rows_[own].view;
    const TensorView& gradient = gradients[own].tensor;
    if (!weight) check.refuse(name, "none, as the layer has no such weight", "a tensor");
    check_weight_gradient(check, name, gradients[own], weight.shape());
    check.all_apart({{name, gradient}}, {{"dy", dy}, {"gradients.input", dx.tensor}});
    check.all_apart({{name, gradient}}, others);
    check_spared_by(check, name, gradient);
    for (std::size_t later = own + 1; later < rows_.size(); ++later) {
      check.apart(name, gradient, rows_[later].gradient_name, gradients[later].tensor);
    }
  }
}

void WeightRows::check_shapes(const Check& check, std::span<const TensorView> moved) const {
  // A tensor that has come or gone explains the others' shapes, so it is named first.
  for (std::size_t i = 0; i < rows_.size(); ++i) {
    if (*rows_[i].view) check.input(rows_[i].weight_name, moved[i]);
    if (!*rows_[i].view && moved[i])
      check.refuse(rows_[i].weight_name, "none, as before", "a tensor");
  }
  for (std::size_t i = 0; i < rows_.size(); ++i) {
    if (moved[i]) check.input(rows_[i].weight_name, moved[i]).shape(rows_[i].view->shape());
  }
}

void WeightRows::rebind_rows(Context& ctx, std::span<const TensorView> moved,
                             const std::function<void()>& on_new_device) {
  KeptMemory kept(ctx, {moved.begin(), moved.end()});
  const auto successor = [&](const TensorView* member) {
    if (member == nullptr) return TensorView();
    return moved[std::ranges::find(rows_, member, &Row::view) - rows_.begin()];
  };
  std::vector<std::function<void()>> commits;
  commits.reserve(projections_.size() + experts_.size());
  for (auto& [layer, weight] : experts_) {
    commits.push_back(GroupedLinearAccess::prepare_rebind(layer, ctx, successor(weight)));
  }
  for (auto& [linear, weight, bias] : projections_) {
    commits.push_back(
        LinearAccess::prepare_rebind(linear, ctx, successor(weight), successor(bias)));
  }
  if (on_new_device && rows_.front().view->device() != ctx.device()) {
    on_new_device();
    watch_.note_new_device();
  }
  for (const auto& commit : commits) {
    commit();
  }
  adopt(moved, std::move(kept));
}

}  // namespace amaxis
