// Warp-wide operations: a struct that each lane fills, and a function that the last lane runs.
#include <cstdint>

#include "emulator/sync.h"
#include "emulator/thread.h"

namespace amaxis::emulator {
namespace {

struct ShuffleOperand {
  uint64_t sent;
  int source;
  uint64_t received;
};

void exchange(void* const operands[kLanes], unsigned mask) {
  const auto of = [&](int lane) { return static_cast<ShuffleOperand*>(operands[lane]); };
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!has_lane(mask, lane)) continue;
    const int source = of(lane)->source;
    of(lane)->received = has_lane(mask, source) ? of(source)->sent : ~uint64_t{0};
  }
}

// Each operand is a vote on the way in and all the votes on the way out.
void count_votes(void* const operands[kLanes], unsigned mask) {
  unsigned votes = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (has_lane(mask, lane)) votes |= *static_cast<unsigned*>(operands[lane]) << lane;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    if (has_lane(mask, lane)) *static_cast<unsigned*>(operands[lane]) = votes;
  }
}

}  // namespace

uint64_t shuffle_bits(unsigned mask, uint64_t bits, int source) {
  ShuffleOperand operand = {.sent = bits, .source = source, .received = 0};
  warp_collective(mask, &exchange, &operand);
  return operand.received;
}

unsigned ballot(unsigned mask, bool vote) {
  unsigned operand = vote ? 1 : 0;
  warp_collective(mask, &count_votes, &operand);
  return operand;
}

}  // namespace amaxis::emulator
