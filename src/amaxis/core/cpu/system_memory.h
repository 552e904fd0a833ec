#pragma once

#include <cstdint>
#include <filesystem>

namespace amaxis::cpu {

/// What can be allocated without swapping or passing a cgroup's limit. Linux grants more, and kills
/// the process on use. `root` holds proc/ and sys/.
std::int64_t available_system_memory(const std::filesystem::path& root = "/");

}  // namespace amaxis::cpu
