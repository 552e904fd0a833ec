#pragma once

#include <vector>

namespace amaxis {

class Linear;

/// Anything that owns FP8 projections. `StepHooks` finds them through this.
class Layer {
 public:
  virtual ~Layer() = default;

  virtual std::vector<Linear*> linears() = 0;
};

}  // namespace amaxis
