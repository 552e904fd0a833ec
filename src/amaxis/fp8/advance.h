#pragma once

#include <vector>

#include "amaxis/fp8/scaling_state.h"

namespace amaxis {

/// States that advance together. They are borrowed, and must outlive the group.
class ScalingGroup {
 public:
  /// Waits for the stream. The states are distinct and on the context's device.
  ScalingGroup(Context& ctx, const std::vector<ScalingState*>& states);

 private:
  friend void delayed_advance(Context& ctx, const ScalingGroup& group);

  Tensor records_;  // one device pointer per state
};

/// Ends an optimizer step for all of the group's states, in one launch: counts the step, moves each
/// pending observation into its history, and sets the scales that are due. See docs/fp8.md.
void delayed_advance(Context& ctx, const ScalingGroup& group);

}  // namespace amaxis
