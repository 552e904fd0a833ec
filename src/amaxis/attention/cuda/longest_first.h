// The order in which blocks take the shares of layout.h. A GPU starts blocks by their index, so
// with the long causal tiles first, the short ones fill the gaps at the end.
#pragma once

#include <algorithm>

#include "amaxis/attention/internal/layout.h"

namespace amaxis::cuda {

// Segments go in sections whose streamed tensors fit the L2 cache together. Within a section, all
// the longest tiles come first. Packed sequences of different lengths stay in the order of
// layout.h: one sequence after another, and each longest first. Either way every share is taken
// once, whatever lengths a graph is replayed with.
class LongestFirst {
 public:
  // `owned` is what the `shares` divide, and each segment streams up to `streamed_bytes`.
  LongestFirst(const flash::Layout& layout, const Sequences& owned, std::int64_t shares,
               std::int64_t streamed_bytes)
      : kv_heads_(layout.kv_heads) {
    constexpr std::int64_t kCacheBytes = 32 << 20;
    const std::int64_t segments = owned.count * layout.kv_heads;
    const bool equal_lengths = owned.tokens == owned.count * owned.longest;
    if (shares == 0 || !equal_lengths || shares % segments != 0) return;
    segments_ = static_cast<unsigned>(segments);
    tiles_ = static_cast<unsigned>(shares / segments_);
    section_ = static_cast<unsigned>(
        std::clamp<std::int64_t>(kCacheBytes / (streamed_bytes + 1), 1, segments_));
  }

  AMAXIS_PORTABLE unsigned share(unsigned block) const {
    if (tiles_ == 0) return block;
    const unsigned first = block / (section_ * tiles_) * section_;
    const unsigned size = segments_ - first < section_ ? segments_ - first : section_;
    const unsigned within = block - first * tiles_;
    const unsigned segment = first + within % size;
    const unsigned tile = within / size;
    return (segment / kv_heads_ * tiles_ + tile) * kv_heads_ + segment % kv_heads_;
  }

 private:
  unsigned kv_heads_;
  unsigned segments_ = 0;
  unsigned tiles_ = 0;  // of each segment
  unsigned section_ = 0;
};

}  // namespace amaxis::cuda
