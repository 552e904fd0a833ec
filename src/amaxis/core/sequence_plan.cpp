#include "amaxis/core/sequence_plan.h"

#include <xxhash.h>

#include <algorithm>

#include "amaxis/core/internal/fail.h"
#include "amaxis/core/internal/plan_watch.h"
#include "amaxis/core/internal/recording.h"

namespace amaxis {
namespace {

std::int64_t longest_sequence(std::span<const std::int64_t> offsets) {
  if (offsets.empty()) fail("SequencePlan: offsets: expected at least one entry, got none");
  if (offsets[0] != 0) fail("SequencePlan: offsets: expected to start at 0, got {}", offsets[0]);
  std::int64_t longest = 0;
  for (std::size_t i = 1; i < offsets.size(); ++i) {
    if (offsets[i] < offsets[i - 1]) {
      fail("SequencePlan: offsets: expected never to fall, got {} after {} at index {}", offsets[i],
           offsets[i - 1], i);
    }
    longest = std::max(longest, offsets[i] - offsets[i - 1]);
  }
  return longest;
}

std::int64_t entries_for(std::int64_t sequences) {
  constexpr std::int64_t kMaxSequences = std::int64_t{1} << 28;
  if (sequences < 0 || sequences > kMaxSequences) {
    fail("SequencePlan: expected 0 to {} sequences, got {}", kMaxSequences, sequences);
  }
  return sequences + 1;
}

}  // namespace

SequencePlan::SequencePlan(Context& ctx, std::span<const std::int64_t> offsets,
                           std::int64_t capacity)
    : tables_(ctx, DType::i64, {2, std::max(std::ssize(offsets), entries_for(capacity))}),
      staging_(ctx, DType::i64, tables_.shape()) {
  offsets_.reserve(tables_.size(1));
  update(ctx, offsets);
}

SequencePlan SequencePlan::uniform(Context& ctx, std::int64_t sequences, std::int64_t length) {
  Shape{sequences, length}.elements();  // refuses negative and overflowing sizes
  std::vector<std::int64_t> offsets(entries_for(sequences));
  for (std::int64_t i = 0; i <= sequences; ++i) {
    offsets[i] = i * length;
  }
  return {ctx, offsets};
}

void SequencePlan::update(Context& ctx, std::span<const std::int64_t> offsets) {
  refuse_capture(ctx, "SequencePlan::update", "update the plan between replays");
  const std::int64_t longest = longest_sequence(offsets);
  if (std::ssize(offsets) - 1 > capacity()) {
    fail("SequencePlan: offsets: expected at most the plan's capacity of {} sequences, got {}",
         capacity(), offsets.size() - 1);
  }
  auto* staged = staging_.host().data<std::int64_t>();
  std::fill(std::copy(offsets.begin(), offsets.end(), staged), staged + capacity() + 1,
            offsets.back());
  std::int64_t* chunks = staged + capacity() + 1;
  chunks[0] = 0;
  for (std::int64_t i = 0; i < capacity(); ++i) {
    const std::int64_t length = staged[i + 1] - staged[i];
    chunks[i + 1] = chunks[i] + length / kChunk + (length % kChunk != 0 ? 1 : 0);
  }
  staging_.upload(ctx, tables_);
  chunks_ = chunks[capacity()];
  offsets_.assign(staged, staged + offsets.size());
  longest_ = longest;
  fingerprint_ = XXH3_64bits(offsets_.data(), offsets_.size() * sizeof(std::int64_t));
  PlanWatch::note_update(ctx, *this);
}

}  // namespace amaxis
