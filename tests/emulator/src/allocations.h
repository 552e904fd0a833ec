#pragma once

#include <cstddef>

namespace amaxis::emulator {

enum class Space {
  kPageable,  // ordinary host memory
  kPinned,
  kDevice,
  kOverrun,  // starts in a pinned or device allocation and ends past its usable part
};

// As on a GPU, host code that touches device memory crashes: its pages can be read and written
// only while one of these exists.
class DeviceAccess {
 public:
  DeviceAccess();
  ~DeviceAccess();
  DeviceAccess(const DeviceAccess&) = delete;
  DeviceAccess& operator=(const DeviceAccess&) = delete;

 private:
  size_t bytes_;
};

Space space_of(const void* address, size_t bytes);

}  // namespace amaxis::emulator
