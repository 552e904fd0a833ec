#pragma once

#include <filesystem>
#include <string>

namespace amaxis::finetune {

/// The bytes of a config or a tokenizer: a regular file of up to 256 MiB.
std::string read_small_file(const std::filesystem::path& path);

}  // namespace amaxis::finetune
