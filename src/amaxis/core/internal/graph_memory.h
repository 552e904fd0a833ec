#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "amaxis/core/internal/pool.h"

namespace amaxis {

/// Stands for a graph, and dies with it.
using GraphToken = std::shared_ptr<const void>;

/// Stands between a GPU's tensors and its pool. A block that is taken or freed during a capture
/// returns to the pool only once that graph is gone, because each replay uses it again.
class GraphMemory {
 public:
  /// `graph` is the one being captured, or null.
  void* allocate(Pool& pool, std::int64_t bytes, const GraphToken& graph);
  void deallocate(Pool& pool, void* data, std::int64_t bytes, const GraphToken& graph) noexcept;
  /// Returns the blocks of graphs that are gone.
  void reclaim(Pool& pool) noexcept;

 private:
  struct Block {
    std::int64_t bytes;  // as the pool lent it
    int users;           // its tensor, if that lives, and its graphs
    const void* maker;   // the graph whose capture took it, if one did
  };
  struct Reservation {
    std::weak_ptr<const void> graph;
    std::vector<void*> blocks;
    std::multimap<std::int64_t, void*> spare;  // freed, for later tensors of the same capture
  };

  Reservation& reservation_of(const GraphToken& graph);
  void drop_user(Pool& pool, void* data) noexcept;

  std::mutex mutex_;  // a user's allocator may take memory back on any thread
  std::unordered_map<void*, Block> blocks_;
  std::vector<Reservation> reservations_;
};

}  // namespace amaxis
