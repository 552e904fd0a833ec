#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "train/model/architecture.h"

namespace amaxis::finetune {

constexpr const char* kConfigName = "config.json";

struct Config {
  tools::Architecture shape;
  std::int64_t max_positions = 0;
  std::vector<std::string> unknown_keys;
};

/// Reads a folder's config.json. An architecture or option that the model lacks is refused by name.
Config read_config(const std::filesystem::path& folder);

/// The text of a folder's config.json, changed to say that the weights are FP32.
std::string fp32_config_text(const std::filesystem::path& folder);

}  // namespace amaxis::finetune
