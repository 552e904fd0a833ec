#pragma once

#include <string>
#include <vector>

#include "amaxis/recipe/recipe.h"

namespace amaxis::tools {

struct LayerOverride {
  std::string layer;
  LayerRecipe settings;
  std::string description;
};

/// The recipe's JSON, with an override after its own for each of `added`. An override matches only
/// its layer, and names only the fields that a cure changes.
std::string with_overrides(const Recipe& recipe, const std::vector<LayerOverride>& added);

}  // namespace amaxis::tools
