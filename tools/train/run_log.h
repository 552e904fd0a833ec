#pragma once

#include <fstream>
#include <string>

#include "train/trainer.h"

namespace amaxis::tools {

/// The JSON Lines of `--log`. With an empty path it writes nothing.
class RunLog {
 public:
  /// A resumed run keeps the file's lines up to `steps_done`, so that it reads as one run.
  RunLog(std::string path, std::int64_t steps_done, const Recipe& recipe);

  void add_step(const StepResult& result, double tokens_per_second);
  void add_validation_loss(double loss);

 private:
  void add_line(const std::string& line);

  std::string path_;
  std::string recipe_;  // on one line
  std::ofstream file_;
};

}  // namespace amaxis::tools
