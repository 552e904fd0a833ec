#pragma once

#include "train/model/model.h"

namespace amaxis::tools {

/// The summed loss, in nats, of predicting each of i32 `tokens` but the first. They are read as one
/// microbatch, in windows of `length`. Observes nothing, and waits for the stream.
double summed_loss(Context& ctx, Model& model, const TensorView& tokens, std::int64_t length);

}  // namespace amaxis::tools
