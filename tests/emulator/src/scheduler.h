// What the scheduler and the units that work beside the threads ask of each other.
#pragma once

namespace amaxis::emulator {

int thread_id();  // in the block

// The thread sleeps until `wake(reason)`. Neither orders memory accesses.
void sleep_on(const void* reason);
void wake(const void* reason);

// Each drops what a thread or block left unfinished, and returns false if there was any.
bool forget_group_products(int thread);
bool forget_mbarriers();
bool forget_named_barriers();

}  // namespace amaxis::emulator
