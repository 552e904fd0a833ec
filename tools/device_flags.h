#pragma once

#include <cstdio>
#include <memory>
#include <string>

#include "amaxis/core/context.h"

namespace amaxis::tools {

struct DeviceFlags {
  std::string device = "auto";  // auto, cpu or cuda
  int threads = 0;
  std::string cpu_target;
};

/// Opens the device and says on `stream` which device and kernels it is.
std::unique_ptr<Context> open_device(const DeviceFlags& flags, std::FILE* stream = stdout);

}  // namespace amaxis::tools
