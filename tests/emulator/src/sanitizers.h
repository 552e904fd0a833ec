// The emulator is built once, without sanitizers, and linked into sanitized programs too. These
// weak symbols are null unless a sanitizer's runtime is present.
#pragma once

#include <cstddef>

extern "C" {
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** fake_stack, const void* bottom,
                                                  size_t size);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* fake_stack, const void** old_bottom,
                                                   size_t* old_size);
[[gnu::weak]] void __asan_poison_memory_region(const volatile void* address, size_t size);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* address, size_t size);

[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_destroy_fiber(void* fiber);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
}

namespace amaxis::emulator {

inline bool has_asan() {
  return __sanitizer_start_switch_fiber != nullptr;
}

inline bool has_tsan() {
  return __tsan_switch_to_fiber != nullptr;
}

// What a thread did before release(x) happens before what another does after acquire(x).
inline void release(void* token) {
  if (has_tsan()) __tsan_release(token);
}

inline void acquire(void* token) {
  if (has_tsan()) __tsan_acquire(token);
}

inline void forbid_access(const void* address, size_t bytes) {
  if (has_asan()) __asan_poison_memory_region(address, bytes);
}

inline void allow_access(const void* address, size_t bytes) {
  if (has_asan()) __asan_unpoison_memory_region(address, bytes);
}

}  // namespace amaxis::emulator
