#pragma once

// The casts and the three products of a GroupedLinear, on validated arguments.

#include <optional>

#include "amaxis/fp8/internal/grouped_tensor.h"
#include "amaxis/layers/grouped_linear.h"
#include "amaxis/layers/internal/health_probe.h"
#include "amaxis/layers/internal/projection.h"
#include "amaxis/ops/internal/grouped_source.h"

namespace amaxis {

/// The experts' weights, as one matrix in groups of equal size.
class ExpertsCache final : public WeightCache {
 public:
  ExpertsCache(Context& ctx, const Masters& masters, const LayerRecipe& recipe,
               std::int64_t first_expert);

  /// Takes launches of its own, as one tensor fills a GPU, and finds each expert's amax itself.
  void refresh(Context& ctx, const ScalingState& state, CastBatch* batch,
               const AmaxHint& hint) override;
  void release() override;

  static bool reads_master(DType /*activations*/) { return false; }

  /// Casts first if stale. Without FP8 the weight takes the activations' type.
  GroupedMatrix get(Context& ctx, const ScalingState& state, DType activations);

 private:
  const TensorView& cast_values() const override { return memory_.front(); }

  void allocate_codes(Context& ctx, const LayerRecipe& recipe);

  std::int64_t first_expert_;
  Tensor plan_;
  GroupedLayout layout_;
  GroupedMemory memory_;
};

class GroupedProducts {
 public:
  using Options = GroupedLinearOptions;
  static constexpr int kWeightRank = 3;

  /// Refuses a strategy that the device or the formats do not allow.
  GroupedProducts(Context& ctx, const Check& check, const LayerRecipe& recipe,
                  const Masters& masters, const Options& options);

  /// The groups have rows. In training, observes x and the weight, and returns what the weight
  /// gradient needs of x.
  GroupedMemory forward(Context& ctx, const RowGroups& groups, GroupedSource x,
                        const Destination& y, bool training);

  /// `activations` is the type that x had. Those of the gradients that are set are wanted.
  void backward(Context& ctx, const RowGroups& groups, const GroupedMemory& x, DType activations,
                GroupedSource dy, const Destination& dx, const Destination& dw);

  GroupedLayout layout_of(Role role, const RowGroups& groups, std::int64_t columns,
                          DType activations) const;

  ScalingState state;
  ExpertsCache weight_cache;
  HealthProbe health;
  bool observes = true;

 private:
  std::int64_t first_expert_;
  bool transposes_;
  // Which products may run on FP8 tensor cores.
  bool native_y_ = false;
  bool native_dx_ = false;
  bool native_dw_ = false;
};

}  // namespace amaxis
