#pragma once

#include <cstdint>

namespace amaxis::test {

/// Calls of `operator new` since the program started, on all threads.
std::int64_t heap_allocations();

}  // namespace amaxis::test
