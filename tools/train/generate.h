#pragma once

#include <string>
#include <string_view>

#include "train/model/model.h"

namespace amaxis::tools {

/// Feeds a model one text piece by piece, through a paged cache and its mixers' recurrent states.
class Decoder {
 public:
  /// For up to `capacity` bytes in all. A model has one decoder at a time.
  Decoder(Context& ctx, Model& model, std::int64_t capacity);

  /// Returns the logits of the byte that follows. `text` is not empty.
  std::vector<float> feed(std::string_view text);

 private:
  Context& ctx_;
  Model& model_;
  PagedCache cache_;
  PagedCache::Sequence sequence_;
  PagedPlan paged_plan_;
  SequencePlan plan_;
};

/// `prompt`, followed by `flags.sample` bytes drawn from the model.
std::string generate(Context& ctx, Model& model, const TrainFlags& flags, std::string_view prompt);

}  // namespace amaxis::tools
