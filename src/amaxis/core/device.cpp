#include "amaxis/core/device.h"

#include "amaxis/core/internal/config.h"
#include "amaxis/core/internal/runtime.h"

namespace amaxis {

int Device::cuda_count() {
#if AMAXIS_WITH_CUDA
  return cuda::device_count();
#else
  return 0;
#endif
}

Device Device::best() {
#if AMAXIS_WITH_CUDA
  if (cuda::device_count() > 0 && cuda::is_supported(0)) return cuda();
#endif
  return cpu();
}

std::string to_string(Device device) {
  return device.is_cuda() ? "cuda:" + std::to_string(device.index()) : "cpu";
}

}  // namespace amaxis
