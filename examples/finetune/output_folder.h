#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "amaxis/core/tensor_file.h"
#include "options.h"

namespace amaxis::finetune {

/// `--output`: the weights, beside the checkpoint's config and tokenizer files.
class OutputFolder {
 public:
  /// Makes the folder. Refuses, before any training, one that cannot be written, or where saving
  /// would replace an input or leave the files of two models together.
  explicit OutputFolder(const Options& options);

  /// Replaces files only once all the new ones are written.
  void save(const TensorFile& weights) const;

 private:
  void check_replaceable(const std::filesystem::path& file, const Options& options) const;

  std::filesystem::path folder_;
  std::map<std::string, std::string> companions_;  // the other files' names and bytes
};

/// Refuses a `--log` that is an input, or that would take the place of a model's file.
void check_log_path(const Options& options);

}  // namespace amaxis::finetune
