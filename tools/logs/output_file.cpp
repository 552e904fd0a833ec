#include "logs/output_file.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <random>

#include "amaxis/core/error.h"
#include "amaxis/core/tensor_file.h"
#include "printable.h"

namespace amaxis::tools {
namespace {

namespace fs = std::filesystem;

Error write_error(const std::string& path, std::string_view cause) {
  return Error(fmt::format("--output: cannot write {}: {}", printable(path), cause));
}

bool write_and_close(std::FILE* file, std::string_view text) {
  const bool written = std::fwrite(text.data(), 1, text.size(), file) == text.size() &&
                       std::fflush(file) == 0 && fsync(fileno(file)) == 0;
  return std::fclose(file) == 0 && written;
}

}  // namespace

OutputFile::OutputFile(std::string path, std::span<const std::string> logs)
    : path_(std::move(path)) {
  if (is_standard_output()) return;
  for (const std::string& log : logs) {
    std::error_code missing;
    if (fs::equivalent(path_, log, missing)) throw write_error(path_, "it is also an input");
  }
  try {
    TensorFile::check_can_save(path_);  // which replaces a file by renaming too
  } catch (const Error& error) {
    throw Error("--output: " + printable(error.what()));
  }
}

void OutputFile::write(std::string_view text) const {
  if (is_standard_output()) {
    std::fwrite(text.data(), 1, text.size(), stdout);  // main reports a failure
    return;
  }
  const fs::path target = fs::weakly_canonical(path_);  // a link stays a link
  const fs::path temporary =
      target.parent_path() / fmt::format(".amaxis-{:08x}.tmp", std::random_device()());
  std::FILE* file = std::fopen(temporary.c_str(), "wbx");
  if (file == nullptr) throw write_error(path_, std::strerror(errno));
  std::error_code ignored;  // the target may be new, and a file system may have no modes
  const fs::file_status earlier = fs::status(target, ignored);
  if (fs::exists(earlier)) fs::permissions(temporary, earlier.permissions(), ignored);

  if (write_and_close(file, text) && std::rename(temporary.c_str(), target.c_str()) == 0) return;
  const int cause = errno;
  std::remove(temporary.c_str());
  throw write_error(path_, std::strerror(cause));
}

}  // namespace amaxis::tools
