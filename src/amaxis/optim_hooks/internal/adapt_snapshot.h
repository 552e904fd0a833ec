#pragma once

#include "amaxis/fp8/scaling_state.h"

namespace amaxis {

/// A valid state that was reached under `from`, made fit to go on under `to`. The rules are in
/// docs/saved_state.md.
ScalingSnapshot adapt_snapshot(const ScalingSnapshot& saved, const LayerRecipe& from,
                               const LayerRecipe& to);

}  // namespace amaxis
