#pragma once

// All that a composite layer does to each of its borrowed tensors, driven by its `kWeightTable`.

#include <array>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "amaxis/core/internal/kept_memory.h"
#include "amaxis/layers/grouped_linear.h"
#include "amaxis/layers/internal/optimizer_steps.h"
#include "amaxis/layers/internal/weight_watch.h"
#include "amaxis/layers/linear.h"

namespace amaxis {

/// The part that is the same for every layer. Spans have an element for each row of the table.
class WeightRows {
 public:
  WeightRows(const WeightRows&) = delete;
  WeightRows& operator=(const WeightRows&) = delete;

  /// In the order in which they were added.
  std::vector<Linear*> linears();

  /// Refuses a result that overlaps a weight.
  void check_spared_by(const Check& check, std::string_view name, const TensorView& result) const;

  /// Each call of the layer comes here before it queues work; see WeightWatch.
  void note_call(const Context& ctx, std::string_view layer) const;

 protected:
  WeightRows() = default;
  ~WeightRows() = default;

  /// `view` is the layer's own member, which `adopt` writes.
  void add_row(std::string_view name, TensorView& view);
  void adopt(std::span<const TensorView> views, KeptMemory kept);
  Linear& add_linear(Context& ctx, const Recipe& recipe, std::string name, const TensorView* weight,
                     const TensorView* bias);
  Linear& add_shared_linear(Context& ctx, const Recipe& recipe, std::string name,
                            const TensorView* weight, const TensorView* bias = nullptr);
  GroupedLinear& add_grouped(Context& ctx, const Recipe& recipe, std::string name,
                             const TensorView* weight, const GroupedLinearOptions& options);

  void check_shapes(const Check& check, std::span<const TensorView> moved) const;
  void check_rows(const Check& check, std::span<const Output> gradients, const TensorView& dy,
                  const Output& dx, std::initializer_list<NamedTensor> others) const;
  void rebind_rows(Context& ctx, std::span<const TensorView> moved,
                   const std::function<void()>& on_new_device);

 private:
  struct Row {
    std::string weight_name;  // as errors call the two
    std::string gradient_name;
    TensorView* view;
    std::optional<OptimizerSteps> steps;  // unless a Linear has the weight
  };
  struct Projection {
    Linear linear;
    const TensorView* weight;
    const TensorView* bias;  // may be null
  };

  struct Experts {
    GroupedLinear layer;
    const TensorView* weight;
  };

  // A projection watches these two from now on.
  void hand_over(const TensorView* weight, const TensorView* bias);
  std::int64_t own_writes() const;

  std::deque<Row> rows_;
  KeptMemory kept_;
  std::deque<Projection> projections_;
  std::deque<Experts> experts_;
  const ScaledWeight* first_weight_ = nullptr;  // tells whether the layer's weights are released
  std::vector<NamedTensor> watched_;            // those that no Linear watches
  WeightWatch watch_;
};

/// A layer's `Weights`, and the Linears on them.
template <typename Core>
class BorrowedWeights : public Core::Weights, public WeightRows {
 public:
  using Weights = typename Core::Weights;
  using Gradients = typename Core::Gradients;
  using Member = TensorView Weights::*;

  BorrowedWeights(const Context& ctx, const Weights& given) : Weights(given) {
    for (const auto& row : Core::kWeightTable) {
      add_row(row.name, this->*row.weight);
    }
    const auto views = views_of(given);
    adopt(views, KeptMemory(ctx, {views.begin(), views.end()}));
  }

  /// The Linear stays at its address, and `rebind` moves it with the rest.
  Linear& add_projection(Context& ctx, const Recipe& recipe, std::string name, Member matrix,
                         Member offsets = nullptr) {
    return add_linear(ctx, recipe, std::move(name), &(this->*matrix),
                      offsets != nullptr ? &(this->*offsets) : nullptr);
  }

  /// The same for a weight that the layer also reads itself, and so goes on watching.
  Linear& add_shared_projection(Context& ctx, const Recipe& recipe, std::string name,
                                Member matrix) {
    return add_shared_linear(ctx, recipe, std::move(name), &(this->*matrix));
  }

  GroupedLinear& add_experts(Context& ctx, const Recipe& recipe, std::string name, Member matrices,
                             const GroupedLinearOptions& options) {
    return add_grouped(ctx, recipe, std::move(name), &(this->*matrices), options);
  }

  /// The weights' gradients are contiguous, shaped as their weights, and apart from each other, the
  /// input's gradient, `dy` and the weights. None of these results, nor `dy`, overlaps the
  /// `others`.
  void check_gradients(const Check& check, const Gradients& gradients, const TensorView& dy,
                       std::initializer_list<NamedTensor> others = {}) const {
    std::array<Output, kRows> by_row;
    for (std::size_t i = 0; i < kRows; ++i) {
      by_row[i] = gradients.*Core::kWeightTable[i].gradient;
    }
    check_rows(check, by_row, dy, gradients.input, others);
  }

  /// The same tensors are present as before, in the same shapes.
  void check_same_shapes(const Check& check, const Weights& moved) const {
    check_shapes(check, views_of(moved));
  }

  /// Changes nothing if it throws. `on_new_device` makes the layer's own tables again.
  void rebind(Context& ctx, const Weights& moved, const std::function<void()>& on_new_device = {}) {
    rebind_rows(ctx, views_of(moved), on_new_device);
  }

 private:
  static constexpr std::size_t kRows = std::size(Core::kWeightTable);
  static_assert(sizeof(Weights) == kRows * sizeof(TensorView), "the table must list every weight");

  static std::array<TensorView, kRows> views_of(const Weights& weights) {
    std::array<TensorView, kRows> views;
    for (std::size_t i = 0; i < kRows; ++i) {
      views[i] = weights.*Core::kWeightTable[i].weight;
    }
    return views;
  }
};

}  // namespace amaxis
