#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "amaxis/core/export.h"
#include "amaxis/core/tensor_view.h"

namespace amaxis {

class Linear;
class ScaledWeight;

/// Anything that owns FP8 projections.
class AMAXIS_API Layer {
 public:
  virtual ~Layer() = default;

  virtual std::vector<Linear*> linears() = 0;

  /// What `StepHooks` acts on: a handle for each weight that has a scaling state. Unless a subclass
  /// says otherwise, they are those of `linears()`.
  virtual std::vector<ScaledWeight*> scaled_weights();

  /// For weights that are whole only while their layer runs, as sharded ones are. Frees their casts
  /// and lets their memory go. Passes are refused until the next `rebind`, and `after_step` casts
  /// nothing. The scaling state and saved passes stay valid.
  void release_weights();
};

/// Part of a layer's `Saved`: which layer made the pass, and on which weights.
struct PassStamp {
  std::shared_ptr<const std::int64_t> layer_version;  ///< the layer's live count of weight changes
  std::int64_t version = 0;                           ///< its value at the forward
  std::int64_t writes_in_place = 0;  ///< to the weights that backward reads without a copy
  DType activations = DType::f32;
};

/// A row of a layer's `kWeightTable`, which lists each of its borrowed tensors once. Code that goes
/// through the table can fill the `Weights` and the `Gradients` of any layer.
template <typename Weights, typename Gradients>
struct WeightRow {
  const char* name;
  TensorView Weights::* weight;
  Output Gradients::* gradient;
};

}  // namespace amaxis
