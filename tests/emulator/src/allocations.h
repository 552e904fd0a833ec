#pragma once

#include <cstddef>

namespace amaxis::emulator {

enum class Space {
  kPageable,  // ordinary host memory
  kPinned,
  kDevice,
  kOverrun,  // starts in a pinned or device allocation and ends past it
};

Space space_of(const void* address, size_t bytes);

}  // namespace amaxis::emulator
