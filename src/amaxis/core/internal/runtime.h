#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "amaxis/core/context.h"

namespace amaxis {

/// Host memory that the device can copy to and from without waiting. Its destructor waits for
/// its last use.
class HostBuffer {
 public:
  virtual ~HostBuffer() = default;
  virtual void* data() const = 0;
  /// Notes that the work queued on `stream` so far uses the buffer.
  virtual void mark_use(void* stream) = 0;
  virtual bool ready() const = 0;
  virtual void wait() = 0;
};

/// What a context needs of its device. Each back end derives its own, with what its kernels share.
class Runtime {
 public:
  virtual ~Runtime() = default;

  /// From the system, aligned as `Allocator` requires. Null when there is not enough.
  virtual void* allocate(std::int64_t bytes) = 0;
  /// Safe while queued work still uses the memory.
  virtual void deallocate(void* data) noexcept = 0;
  /// The pool lent out the first `bytes` of a block, or took it back (0). For memory checkers.
  virtual void note_lent(void* /*block*/, std::int64_t /*bytes*/) noexcept {}
  virtual std::int64_t free_memory() const = 0;
  virtual std::unique_ptr<HostBuffer> make_host_buffer(std::int64_t bytes) = 0;

  /// Queued. Either side of a copy may be host memory.
  virtual void copy(void* to, const void* from, std::int64_t bytes) = 0;
  virtual void zero(void* data, std::int64_t bytes) = 0;
  virtual void synchronize() = 0;

  virtual void* stream() const = 0;
  virtual std::string describe() const = 0;
};

namespace cpu {
std::unique_ptr<Runtime> make_runtime(const ContextOptions& options);
}

namespace cuda {
int device_count();
/// Compute capability 8.0 or later.
bool is_supported(int index);
/// Throws an error that says why, if the device cannot be used.
std::unique_ptr<Runtime> make_runtime(Device device, const ContextOptions& options);
}  // namespace cuda

}  // namespace amaxis
