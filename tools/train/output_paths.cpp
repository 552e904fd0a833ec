#include "train/output_paths.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>

#include "amaxis/core/error.h"

namespace amaxis::tools {
namespace {

namespace fs = std::filesystem;

struct FileFlag {
  std::string_view flag;
  const std::string& path;

  [[noreturn]] void refuse(std::string_view cause) const {
    throw Error(fmt::format("{}: cannot write {}: {}", flag, path, cause));
  }
};

fs::path resolved(const std::string& path) {
  std::error_code ignored;
  return fs::weakly_canonical(fs::absolute(path), ignored);
}

void check_differs(const FileFlag& output, const FileFlag& other) {
  if (output.path.empty() || other.path.empty()) return;
  std::error_code missing;
  if (fs::equivalent(output.path, other.path, missing) ||
      resolved(output.path) == resolved(other.path)) {
    output.refuse(fmt::format("it is also the {} file", other.flag));
  }
}

// A checkpoint is replaced by renaming, so its folder must be writable.
void check_replaceable(const FileFlag& output) {
  if (output.path.empty()) return;
  std::error_code error;
  const fs::file_status status = fs::status(output.path, error);
  if (error && error != std::errc::no_such_file_or_directory) output.refuse(error.message());
  if (fs::exists(status) && !fs::is_regular_file(status)) output.refuse("it is not a regular file");
  const fs::path folder = resolved(output.path).parent_path();
  if (access(folder.c_str(), W_OK | X_OK) != 0) {
    output.refuse(fmt::format("folder {}: {}", folder.string(), std::strerror(errno)));
  }
}

}  // namespace

void check_output_paths(const TrainFlags& flags) {
  const FileFlag checkpoint{"--checkpoint", flags.checkpoint};
  const FileFlag log{"--log", flags.log};
  check_replaceable(checkpoint);
  for (const FileFlag& output : {checkpoint, log}) {
    check_differs(output, {"--data", flags.data});
    check_differs(output, {"--recipe", flags.recipe});
  }
  check_differs(log, checkpoint);
  check_differs(log, {"--resume", flags.resume});
}

}  // namespace amaxis::tools
