#pragma once

#include <span>
#include <string>
#include <string_view>

namespace amaxis::tools {

/// The `--output` of a command that reads logs. `-` is standard output.
class OutputFile {
 public:
  /// Refuses, before any work, a path that cannot be written or that is one of the logs.
  OutputFile(std::string path, std::span<const std::string> logs);

  bool is_standard_output() const { return path_ == "-"; }

  /// An earlier file stays whole if this fails.
  void write(std::string_view text) const;

 private:
  std::string path_;
};

}  // namespace amaxis::tools
