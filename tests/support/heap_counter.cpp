#include "support/heap_counter.h"

#include <atomic>
#include <cstdlib>
#include <new>

namespace {
std::atomic<std::int64_t> allocations = 0;
}

std::int64_t amaxis::test::heap_allocations() {
  return allocations;
}

void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(bytes == 0 ? 1 : bytes);
}

void* operator new(std::size_t bytes) {
  if (void* data = operator new(bytes, std::nothrow)) return data;
  throw std::bad_alloc();
}

void operator delete(void* data) noexcept {
  std::free(data);
}

void operator delete(void* data, std::size_t /*bytes*/) noexcept {
  std::free(data);
}
