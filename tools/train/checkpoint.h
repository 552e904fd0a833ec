#pragma once

#include "train/trainer.h"

namespace amaxis::tools {

/// Writes `--checkpoint`: the trainer's state, and the flags that it came from.
void write_checkpoint(Trainer& trainer, const TrainFlags& flags, const Corpus& corpus);

struct Resumed {
  std::vector<std::string> notes;
  std::size_t fingerprint = 0;  // of all that was loaded
};

/// Loads `--resume`. Another model shape, or leaving out --data, is an error. Other changed flags
/// only get a note, since the run can go on, though not as the first would have.
Resumed resume(Trainer& trainer, const TrainFlags& flags, const Corpus& corpus);

/// The flags and data that decide the run's next steps, for ranks to compare.
std::string describe_run(Trainer& trainer, const TrainFlags& flags, const Corpus& corpus);

}  // namespace amaxis::tools
