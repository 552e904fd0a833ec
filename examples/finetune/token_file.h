#pragma once

#include <span>
#include <vector>

#include "amaxis/core/tensor_view.h"
#include "options.h"

namespace amaxis::finetune {

/// `--data`: a safetensors file with one I32 or I64 tensor, `tokens`. The last tenth is held out.
class TokenFile {
 public:
  /// Refuses an id outside the vocabulary, and a file too short for the options.
  TokenFile(const Options& options, std::int64_t vocabulary);

  std::span<const std::int32_t> training() const;
  /// Host i32: one token, and then up to `--eval-tokens` to predict.
  TensorView held_out() const;

 private:
  std::vector<std::int32_t> ids_;
  std::int64_t eval_tokens_;
};

}  // namespace amaxis::finetune
