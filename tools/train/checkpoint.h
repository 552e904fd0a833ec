#pragma once

#include "train/trainer.h"

namespace amaxis::tools {

/// Writes `--checkpoint`: the trainer's state, and the flags that it came from.
void write_checkpoint(Trainer& trainer, const TrainFlags& flags, const Corpus& corpus);

/// Loads `--resume`. Another model shape, or leaving out --data, is an error. Other changed flags
/// only get a note, which is returned, since the run can go on, though not as the first would have.
std::vector<std::string> resume(Trainer& trainer, const TrainFlags& flags, const Corpus& corpus);

/// All that decides the run's next steps, for ranks to compare.
std::string describe_run(Trainer& trainer, const TrainFlags& flags, const Corpus& corpus);

}  // namespace amaxis::tools
