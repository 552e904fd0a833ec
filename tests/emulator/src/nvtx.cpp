// The stand-in for NVTX.
#include <nvtx3/nvToolsExt.h>

#include "emulator/ranges.h"

namespace amaxis::emulator {
namespace {

thread_local std::vector<std::string>* range_log = nullptr;
thread_local int depth = 0;

}  // namespace

void log_ranges(std::vector<std::string>* log) {
  range_log = log;
}

int open_ranges() {
  return depth;
}

}  // namespace amaxis::emulator

using namespace amaxis::emulator;

int nvtxRangePushA(const char* message) {
  if (range_log != nullptr) range_log->push_back(std::string(depth, ' ') + message);
  return depth++;
}

int nvtxRangePop() {
  return depth > 0 ? --depth : -1;
}
