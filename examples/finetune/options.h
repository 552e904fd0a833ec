#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "device_flags.h"

namespace amaxis::finetune {

struct Options {
  tools::DeviceFlags device;
  std::string model;
  std::string data;
  std::string recipe;  // empty: delayed scaling
  std::string output;  // empty: nothing is saved
  bool save_fp32 = false;
  std::int64_t batch = 4;
  std::int64_t length = 256;
  std::int64_t accumulate = 1;
  std::int64_t steps = 100;
  double learning_rate = 1e-4;
  std::int64_t seed = 0;
  std::int64_t eval_tokens = 16384;
  std::string log;
  std::int64_t health_every = 0;

  std::int64_t microbatch_tokens() const { return batch / accumulate * length; }
};

/// Returns an exit status if the program should end: after --help, or a bad flag.
std::optional<int> parse_options(int argc, char** argv, Options& options);

}  // namespace amaxis::finetune
