// What a profiler would see of this thread's NVTX ranges.
#pragma once

#include <string>
#include <vector>

namespace amaxis::emulator {

// Until it is called with null, adds each range to `log` as it opens, after a space for each range
// that encloses it.
void log_ranges(std::vector<std::string>* log);
int open_ranges();

}  // namespace amaxis::emulator
