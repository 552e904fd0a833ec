#pragma once

#include "advise/diagnosis.h"

namespace amaxis::tools {

struct Cure {
  LayerRecipe settings;
  std::string reason;
};

/// The cheapest change to the settings of a layer that clips or underflows.
Cure choose_cure(const Diagnosis& diagnosis, const LayerRecipe& settings);

}  // namespace amaxis::tools
