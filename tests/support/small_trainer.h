#pragma once

#include "train/trainer.h"

namespace amaxis::test {

/// `amaxis train`'s loop on a tiny model that has every kind of layer, with two microbatches a
/// step.
struct SmallTrainer {
  static tools::TrainFlags small_flags() {
    tools::TrainFlags small;
    small.model = {.blocks = {"kda", "attention", "gated_delta"}, .width = 32, .heads = 2};
    small.batch = 2;
    small.length = 12;
    small.accumulate = 2;
    return small;
  }

  SmallTrainer(Context& ctx, Scaling scaling)
      : trainer(ctx, flags, LayerRecipe{.scaling = scaling}, corpus) {}

  void run(int steps) {
    for (int step = 0; step < steps; ++step) {
      trainer.step();
    }
  }

  tools::TrainFlags flags = small_flags();
  tools::Corpus corpus{"", flags.length};
  tools::Trainer trainer;
};

}  // namespace amaxis::test
