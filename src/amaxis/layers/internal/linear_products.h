#pragma once

// The casts and the three products of a Linear, on validated arguments.

#include <optional>

#include "amaxis/core/internal/check.h"
#include "amaxis/core/internal/destination.h"
#include "amaxis/layers/internal/health_probe.h"
#include "amaxis/layers/internal/weight_cache.h"

namespace amaxis {

class LinearProducts {
 public:
  /// Refuses a strategy that the device or the formats do not allow.
  LinearProducts(Context& ctx, const Check& check, const LayerRecipe& recipe, const Matrix& weight);

  /// In training, observes x and the weight, and returns what the weight gradient needs of x.
  CastBuffers forward(Context& ctx, const Matrix& x, const Matrix& bias, const Destination& y,
                      bool training);

  /// `activations` is the type that x had.
  void backward(Context& ctx, const Operand& x, DType activations, const Matrix& dy,
                const std::optional<Destination>& dx, const std::optional<Destination>& dw);

  ScalingState state;
  WeightCache weight_cache;
  HealthProbe health;
  bool observes = true;

 private:
  bool uses_fp8() const { return state.recipe().scaling != Scaling::none; }
  CastBuffers cast_input(Context& ctx, const Matrix& x, bool training) const;

  // Which products run on FP8 tensor cores.
  bool native_y_ = false;
  bool native_dx_ = false;
  bool native_dw_ = false;
  // Which read transposed copies of the operands whose rows they sum over.
  bool transposed_dx_ = false;
  bool transposed_dw_ = false;
};

}  // namespace amaxis
