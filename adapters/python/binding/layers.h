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
  bool was_training = false;             // in the last call
  std::int64_t optimizer_steps = 0;      // of the whole process, at the last call
  std::int64_t steps_without_hooks = 0;  // calls since `after_step` that followed one of those
};

}  // namespace amaxis::python
