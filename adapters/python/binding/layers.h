#pragma once

#include "amaxis/torch/internal/owner_state.h"
#include "modules.h"

namespace amaxis::python {

/// What stands behind one Python module.
struct Core {
  explicit Core(AnyModule made) : any(std::move(made)), state(*any.owner) {}

  AnyModule any;
  nn::OwnerState state;
  bool has_run = false;
};

}  // namespace amaxis::python
