#include "fiber.h"

#include <sys/mman.h>

#include <cstdint>
#include <new>

#include "sanitizers.h"

namespace amaxis::emulator {
namespace {

namespace context = boost::context::detail;

constexpr size_t kStackBytes = size_t{256} << 10;
constexpr size_t kGuardBytes = size_t{64} << 10;
constexpr unsigned kSwitchWithoutOrdering = 1;  // __tsan_switch_to_fiber_no_sync

}  // namespace

void Fiber::start(void (*entry)()) {
  void* memory = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  mprotect(memory, kGuardBytes, PROT_NONE);
  stack_ = static_cast<char*>(memory);
  entry_ = entry;

  // Stack tops that differ only in their page would all compete for the same few cache sets.
  const size_t stagger = reinterpret_cast<uintptr_t>(memory) / kStackBytes % 61 * 320;
  const size_t bytes = kStackBytes - stagger;
  context_ = context::make_fcontext(stack_ + bytes, bytes, &trampoline);
  if (has_tsan()) tsan_fiber_ = __tsan_create_fiber(0);
}

void Fiber::discard() {
  if (!started()) return;
  if (has_tsan()) {
    // There and back, so that whatever the fiber had done precedes what the caller does next.
    void* caller = __tsan_get_current_fiber();
    __tsan_switch_to_fiber(tsan_fiber_, kSwitchWithoutOrdering);
    __tsan_switch_to_fiber(caller, 0);
    __tsan_destroy_fiber(tsan_fiber_);
  }
  allow_access(stack_, kStackBytes);
  munmap(stack_, kStackBytes);
  stack_ = nullptr;
}

void Fiber::resume() {
  void* fake_stack = nullptr;
  if (has_asan()) __sanitizer_start_switch_fiber(&fake_stack, stack_, kStackBytes);
  if (has_tsan()) {
    tsan_scheduler_ = __tsan_get_current_fiber();
    __tsan_switch_to_fiber(tsan_fiber_, kSwitchWithoutOrdering);
  }
  context_ = context::jump_fcontext(context_, this).fctx;
  if (has_asan()) __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void Fiber::suspend() {
  void* fake_stack = nullptr;
  if (has_asan()) {
    __sanitizer_start_switch_fiber(&fake_stack, scheduler_stack_, scheduler_stack_bytes_);
  }
  if (has_tsan()) __tsan_switch_to_fiber(tsan_scheduler_, kSwitchWithoutOrdering);
  scheduler_ = context::jump_fcontext(scheduler_, nullptr).fctx;
  if (has_asan()) {
    __sanitizer_finish_switch_fiber(fake_stack, &scheduler_stack_, &scheduler_stack_bytes_);
  }
}

void Fiber::trampoline(context::transfer_t from) {
  auto* self = static_cast<Fiber*>(from.data);
  self->scheduler_ = from.fctx;
  if (has_asan()) {
    __sanitizer_finish_switch_fiber(nullptr, &self->scheduler_stack_,
                                    &self->scheduler_stack_bytes_);
  }
  self->entry_();
}

}  // namespace amaxis::emulator
