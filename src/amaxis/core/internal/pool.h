#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "amaxis/core/allocator.h"
#include "amaxis/core/internal/runtime.h"

namespace amaxis {

/// Keeps freed blocks by size class. All of a context's work is on one stream, so a freed block can
/// be handed out again at once. Steps that repeat the same requests soon allocate nothing.
class Pool {
 public:
  /// With a user's allocator, the pool only passes requests on and counts them.
  Pool(Runtime& runtime, Device device, std::shared_ptr<Allocator> user_allocator);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  /// Null for 0 bytes. Throws when memory runs out.
  void* allocate(std::int64_t bytes);
  void deallocate(void* data, std::int64_t bytes) noexcept;
  void release_cached() noexcept;

  std::int64_t system_allocations() const { return system_allocations_; }
  std::int64_t bytes_in_use() const { return bytes_in_use_; }
  std::int64_t peak_bytes_in_use() const { return peak_bytes_in_use_; }
  std::int64_t bytes_cached() const;

 private:
  struct SizeClass {
    std::vector<void*> free_blocks;  // has capacity for all `blocks`, so freeing never allocates
    std::size_t blocks = 0;
  };

  void* take_cached_block(std::int64_t block_bytes);
  void* take_block(std::int64_t block_bytes);

  Runtime& runtime_;
  Device device_;
  std::shared_ptr<Allocator> user_allocator_;
  std::map<std::int64_t, SizeClass> classes_;
  std::unordered_map<void*, SizeClass*> class_of_block_;
  std::int64_t system_allocations_ = 0;
  std::int64_t bytes_in_use_ = 0;
  std::int64_t peak_bytes_in_use_ = 0;
};

}  // namespace amaxis
