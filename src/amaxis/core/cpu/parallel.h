#pragma once

#include <algorithm>
#include <cfenv>
#include <cstdint>

#include "amaxis/core/context.h"
#include "amaxis/core/cpu/runtime.h"
#include "amaxis/core/internal/portable.h"

namespace amaxis::cpu {

/// The host program may have turned on flush-to-zero or another rounding mode, which would change
/// FP8 codes. Tasks run under this guard.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatEnvironment(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment& operator=(const DefaultFloatEnvironment&) = delete;
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

using TaskFunction = void (*)(const void* closure, std::int64_t task, int worker);
void run_tasks(const Context& ctx, std::int64_t tasks, TaskFunction function, const void* closure);

/// Calls `body(task, worker)` for each task, in any order. `worker` is below `thread_count(ctx)`
/// and picks scratch memory; no result may depend on it. `body` must not throw.
template <typename Body>
void parallel_for(const Context& ctx, std::int64_t tasks, const Body& body) {
  const TaskFunction call = [](const void* closure, std::int64_t task, int worker) {
    (*static_cast<const Body*>(closure))(task, worker);
  };
  run_tasks(ctx, tasks, call, &body);
}

/// Calls `body(begin, end)` over `count` items in ranges of `grain`. The ranges do not depend on
/// the thread count, so neither do sums made per range and then added in order.
template <typename Body>
void parallel_ranges(const Context& ctx, std::int64_t count, std::int64_t grain, const Body& body) {
  parallel_for(ctx, ceil_div(count, grain), [&](std::int64_t task, int /*worker*/) {
    body(task * grain, std::min(count, (task + 1) * grain));
  });
}

/// Calls `body()` on this thread, in the float environment that tasks get.
template <typename Body>
void serially(const Context& ctx, const Body& body) {
  parallel_for(ctx, 1, [&](std::int64_t /*task*/, int /*worker*/) { body(); });
}

/// Elements that make a streaming task worth handing to a thread.
constexpr std::int64_t kTaskElements = 1 << 15;

inline std::int64_t rows_per_task(std::int64_t columns) {
  return ceil_div(kTaskElements, std::max<std::int64_t>(columns, 1));
}

}  // namespace amaxis::cpu
