#include <fmt/core.h>

#include "commands.h"

namespace amaxis::tools {

// One line each, best first. Scripts read the first two columns.
int run_devices() {
  for (int index = 0; index < Device::cuda_count(); ++index) {
    fmt::print("{:<6}{:<13}{}\n", "cuda", index, Context(Device::cuda(index)).describe());
  }
  for (const std::string& target : cpu_targets()) {
    const Context ctx(Device::cpu(), {.cpu_target = target});
    fmt::print("{:<6}{:<13}{}\n", "cpu", target, ctx.describe());
  }
  return 0;
}

}  // namespace amaxis::tools
