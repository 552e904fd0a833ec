#include "amaxis/core/internal/graph_memory.h"

namespace amaxis {

GraphMemory::Reservation& GraphMemory::reservation_of(const GraphToken& graph) {
  for (Reservation& reservation : reservations_) {
    if (reservation.graph.lock() == graph) return reservation;
  }
  return reservations_.emplace_back(Reservation{graph, {}, {}});
}

void* GraphMemory::allocate(Pool& pool, std::int64_t bytes, const GraphToken& graph) {
  constexpr std::int64_t kMaxOversize = 4;  // as in the pool
  reclaim(pool);
  if (!graph || bytes == 0) return pool.allocate(bytes);
  std::unique_lock lock(mutex_);
  std::multimap<std::int64_t, void*>& spare = reservation_of(graph).spare;
  if (const auto fit = spare.lower_bound(bytes);
      fit != spare.end() && fit->first / kMaxOversize <= bytes) {
    void* const data = spare.extract(fit).mapped();
    ++blocks_.find(data)->second.users;
    return data;
  }
  lock.unlock();  // a user's allocator may free tensors to make room
  void* const data = pool.allocate(bytes);
  lock.lock();
  blocks_[data] = {.bytes = bytes, .users = 2, .maker = graph.get()};
  reservation_of(graph).blocks.push_back(data);
  return data;
}

void GraphMemory::deallocate(Pool& pool, void* data, std::int64_t bytes,
                             const GraphToken& graph) noexcept {
  if (data == nullptr) return;
  const std::scoped_lock lock(mutex_);
  if (!graph) return blocks_.contains(data) ? drop_user(pool, data) : pool.deallocate(data, bytes);
  Block& block = blocks_.try_emplace(data, Block{bytes, 1, nullptr}).first->second;
  if (block.maker == graph.get()) {
    --block.users;
    reservation_of(graph).spare.emplace(block.bytes, data);
  } else {
    // It may be an input of every replay, so nothing may overwrite it. The graph succeeds the
    // tensor.
    reservation_of(graph).blocks.push_back(data);
  }
}

void GraphMemory::drop_user(Pool& pool, void* data) noexcept {
  const auto found = blocks_.find(data);
  if (--found->second.users > 0) return;
  pool.deallocate(data, found->second.bytes);
  blocks_.erase(found);
}

void GraphMemory::reclaim(Pool& pool) noexcept {
  const std::scoped_lock lock(mutex_);
  std::erase_if(reservations_, [&](const Reservation& reservation) {
    if (!reservation.graph.expired()) return false;
    for (void* const data : reservation.blocks) {
      blocks_.find(data)->second.maker = nullptr;  // a later token may have the same address
      drop_user(pool, data);
    }
    return true;
  });
}

}  // namespace amaxis
