#pragma once

#include <boost/context/detail/fcontext.hpp>
#include <cstddef>

namespace amaxis::emulator {

// A stack of its own on which `entry` runs, for ever. It uses Boost.Context's bare switch, because
// the sanitizers must be told on both sides of every jump. A switch orders no memory accesses.
class Fiber {
 public:
  Fiber() = default;
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  bool started() const { return stack_ != nullptr; }
  void start(void (*entry)());
  void discard();  // forgets the stack without unwinding it

  void resume();   // from the scheduler
  void suspend();  // from the fiber

 private:
  static void trampoline(boost::context::detail::transfer_t from);

  void (*entry_)() = nullptr;
  char* stack_ = nullptr;
  boost::context::detail::fcontext_t context_ = nullptr;
  boost::context::detail::fcontext_t scheduler_ = nullptr;

  const void* scheduler_stack_ = nullptr;
  size_t scheduler_stack_bytes_ = 0;
  void* tsan_fiber_ = nullptr;
  void* tsan_scheduler_ = nullptr;
};

}  // namespace amaxis::emulator
