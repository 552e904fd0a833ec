#include "amaxis/core/cpu/system_memory.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>

namespace amaxis::cpu {
namespace {

namespace fs = std::filesystem;

// The rest of the first line that starts with `key`.
std::optional<std::string> text_after(const fs::path& path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key)) return line.substr(key.size());
  }
  return std::nullopt;
}

std::optional<std::int64_t> number_after(const fs::path& path, std::string_view key) {
  std::istringstream text(text_after(path, key).value_or(""));
  std::int64_t number = 0;
  return text >> number ? std::optional(number) : std::nullopt;
}

}  // namespace

std::int64_t available_system_memory(const fs::path& root) {
  constexpr std::int64_t kUnknownKibibytes = std::int64_t{1} << 50;
  std::int64_t available =
      1024 * number_after(root / "proc/meminfo", "MemAvailable:").value_or(kUnknownKibibytes);
  // Containers and batch schedulers set a limit on the process's cgroup or on one above it.
  for (fs::path group = text_after(root / "proc/self/cgroup", "0::/").value_or("");;
       group = group.parent_path()) {
    const fs::path folder = root / "sys/fs/cgroup" / group;
    if (const auto limit = number_after(folder / "memory.max", "")) {
      const std::int64_t used = number_after(folder / "memory.stat", "anon ").value_or(0);
      available = std::clamp<std::int64_t>(*limit - used, 0, available);
    }
    if (group.empty()) return available;
  }
}

}  // namespace amaxis::cpu
