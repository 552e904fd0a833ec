// What the Hopper attention kernels share: a block of two consumer warpgroups and one producer.
#pragma once

#include "amaxis/attention/cuda/longest_first.h"
#include "amaxis/attention/cuda/tiles.h"
#include "amaxis/core/cuda/producer.h"

namespace amaxis::cuda {

inline constexpr int kConsumers = 2;
inline constexpr int kConsumerWarps = kConsumers * kGroupWarps;
inline constexpr int kConsumerThreads = kConsumers * kGroupThreads;
inline constexpr int kHopperThreads = kConsumerThreads + kGroupThreads;
inline constexpr int kHopperStages = 2;

// Named barriers. Each consumer has a turn of its own, from kFirstTurn on.
inline constexpr int kConsumerBarrier = 1;
inline constexpr int kFirstTurn = 2;

__device__ __forceinline__ void sync_consumers() {
  hw::sync_named(kConsumerBarrier, kConsumerThreads);
}

// Calls produce() or consume(warpgroup). All start with 168 registers, and the producer gives up
// what the consumers' sums need.
template <class Produce, class Consume>
__device__ __forceinline__ void take_roles(Produce produce, Consume consume) {
  const int group = warpgroup_index();
  if (group == kConsumers) {
    hw::lower_registers<40>();
    produce();
  } else {
    hw::raise_registers<232>();
    consume(group);
  }
}

// Pages lie anywhere, and so do their queries, so both are gathered.
inline HeadsMap map_rows(const flash::Layout& layout, const Heads& tensor, int rows) {
  if (layout.is_paged()) return {};
  const int group = layout.group.divisor();
  return map_heads(tensor, layout.queries, layout.kv_heads * group, {rows, group});
}

inline HeadsMap map_keys(const flash::Layout& layout, const Heads& tensor, int keys) {
  return layout.is_paged() ? HeadsMap{} : map_heads(tensor, layout.keys, layout.kv_heads, {keys});
}

// A span of a segment's rows or keys, for the producer to bring into tiles.
struct Delivery {
  Segment segment;
  Span span;
  hw::Barrier& landed;

  template <class Tile>
  __device__ __forceinline__ void rows(Tile& tile, const Heads& from, const HeadsMap& map) const {
    const auto place_of = [&](int row) { return segment.row_place(span.begin + row); };
    produce(tile, from, map, span.size(), place_of, landed);
  }

  template <class Tile>
  __device__ __forceinline__ void keys(Tile& tile, const Heads& from, const HeadsMap& map) const {
    const auto place_of = [&](int key) { return segment.key_place(span.begin + key); };
    produce(tile, from, map, span.size(), place_of, landed);
  }
};

}  // namespace amaxis::cuda
