#pragma once

#include <cstddef>

namespace amaxis::emulator {

// Shared memory for the length of one launch.
//
// `__shared__` variables are the program's thread-local storage, among its real thread-local
// variables. Kernels use none of those, so all of it is set aside here and put back afterwards.
class SharedMemory {
 public:
  explicit SharedMemory(size_t dynamic_bytes);
  ~SharedMemory();
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;

  // Fills it with NaN, before each block.
  void poison();

  // Whether the block wrote just past its dynamic shared memory.
  bool overran() const;

 private:
  size_t dynamic_bytes_;
  void* statics_ = nullptr;
  size_t static_bytes_ = 0;
};

}  // namespace amaxis::emulator
