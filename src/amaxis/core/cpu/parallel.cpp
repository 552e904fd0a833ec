#include "amaxis/core/cpu/parallel.h"

#include <omp.h>

#include <atomic>

namespace amaxis::cpu {

void run_tasks(const Context& ctx, std::int64_t tasks, TaskFunction function, const void* closure) {
  std::atomic<std::int64_t> next_task = 0;
  const auto work = [&](int worker) {
    const DefaultFloatEnvironment environment;
    for (std::int64_t task = next_task++; task < tasks; task = next_task++) {
      function(closure, task, worker);
    }
  };
  const int threads = thread_count(ctx);
  if (threads == 1 || tasks <= 1) return work(0);

  // Always the whole team: OpenMP allocates whenever the team's size changes.
#pragma omp parallel num_threads(threads)
  work(omp_get_thread_num());
}

}  // namespace amaxis::cpu
