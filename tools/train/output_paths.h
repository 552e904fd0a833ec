#pragma once

#include "train/flags.h"

namespace amaxis::tools {

/// Refuses, before any training, a log or checkpoint that could not be written or that would
/// overwrite another of the run's files.
void check_output_paths(const TrainFlags& flags);

}  // namespace amaxis::tools
