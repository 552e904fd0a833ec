// bar.sync and bar.arrive.
#include "emulator/hopper_units.h"
#include "emulator/thread.h"
#include "sanitizers.h"
#include "scheduler.h"

namespace amaxis::emulator {
namespace {

constexpr int kNames = 16;

struct NamedBarrier {
  int threads = 0;
  int arrived = 0;
  unsigned round = 0;
  uint64_t tokens[2] = {};  // for ThreadSanitizer, by the round's parity
};

NamedBarrier barriers[kNames];

}  // namespace

void named_barrier(int name, int threads, bool waits) {
  if (name < 1 || name >= kNames || threads % kLanes != 0) {
    fault(cudaErrorIllegalInstruction, "a named barrier is 1 to 15, and counts whole warps");
  }
  NamedBarrier& barrier = barriers[name];
  if (barrier.arrived > 0 && barrier.threads != threads) {
    fault(cudaErrorLaunchFailure, "threads disagree on a named barrier's count");
  }
  barrier.threads = threads;
  uint64_t* token = &barrier.tokens[barrier.round % 2];
  release(token);
  if (++barrier.arrived == threads) {
    barrier.arrived = 0;
    ++barrier.round;
    wake(&barrier);
  } else if (waits) {
    sleep_on(&barrier);
  }
  if (waits) acquire(token);
}

bool forget_named_barriers() {
  bool none = true;
  for (NamedBarrier& barrier : barriers) {
    none = none && barrier.arrived == 0;
    barrier.arrived = 0;
  }
  return none;
}

}  // namespace amaxis::emulator
