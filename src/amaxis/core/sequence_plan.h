#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "amaxis/core/tensor.h"
#include "amaxis/core/transfer.h"

namespace amaxis {

/// How a batch's tokens divide into sequences. Validated once, kept on the device, and shared by
/// all layers. Sequence `s` is tokens `offsets[s]` up to `offsets[s + 1]`, and may be empty.
class SequencePlan {
 public:
  /// `offsets` starts at 0 and never falls. `capacity` reserves room for `update` to bring more
  /// sequences than these.
  SequencePlan(Context& ctx, std::span<const std::int64_t> offsets, std::int64_t capacity = 0);

  /// A plain batch: `sequences` of `length` tokens each.
  static SequencePlan uniform(Context& ctx, std::int64_t sequences, std::int64_t length);

  /// Replaces the offsets in place, in stream order.
  void update(Context& ctx, std::span<const std::int64_t> offsets);

  std::int64_t sequences() const { return std::ssize(offsets_) - 1; }
  std::int64_t tokens() const { return offsets_.back(); }
  std::int64_t longest() const { return longest_; }
  std::int64_t capacity() const { return device_offsets_.size(0) - 1; }
  std::span<const std::int64_t> offsets() const { return offsets_; }

  /// i64 [capacity + 1]. Sequences past the last are empty.
  const TensorView& device_offsets() const { return device_offsets_; }

 private:
  std::vector<std::int64_t> offsets_;
  std::int64_t longest_ = 0;
  Tensor device_offsets_;
  Transfer staging_;
};

}  // namespace amaxis
