#pragma once

#include <string>
#include <string_view>

#include "train/job/job.h"
#include "train/model/model.h"

namespace amaxis::tools {

/// Nats per byte over `text`, read in windows and microbatches of the training sizes.
double validation_loss(Context& ctx, Model& model, const TrainFlags& flags, std::string_view text,
                       Job& job);

}  // namespace amaxis::tools
