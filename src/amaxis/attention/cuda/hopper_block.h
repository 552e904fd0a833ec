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

// Results take the place of the inputs, once both consumers have done with those.
template <class Consumer>
__device__ __forceinline__ void stage_over_inputs(Consumer& consumer) {
  sync_consumers();
  consumer.stage_results();
  sync_consumers();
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

struct BackwardMaps {
  HeadsMap q;
  HeadsMap dout;
  HeadsMap k;
  HeadsMap v;
};

inline BackwardMaps map_backward(const flash::BackwardJob& job, int rows, int keys) {
  const flash::Operands& in = job.in;
  return {.q = map_rows(in.layout, in.q, rows),
          .dout = map_rows(in.layout, job.dout, rows),
          .k = map_keys(in.layout, in.k, keys),
          .v = map_keys(in.layout, in.v, keys)};
}

// For blocks that own so many rows, and stream keys and values.
inline LongestFirst order_of_rows(const flash::Operands& in, int rows) {
  const std::int64_t key_bytes = in.layout.keys.longest * 2 * (in.k.width + in.v.width);
  return {in.layout, in.layout.queries, flash::row_shares(in.layout, rows), key_bytes};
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
