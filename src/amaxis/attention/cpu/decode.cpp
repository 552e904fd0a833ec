// Streams keys and values straight from memory. A task takes several key heads of one sequence a
// few tokens at a time, so that it reads whole pages in order, and prefetches the next tokens.
#include "amaxis/attention/cpu/decode.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "amaxis/attention/cpu/decode.cpp"
#include <hwy/foreach_target.h>

#include "amaxis/attention/cpu/softmax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace amaxis::cpu::HWY_NAMESPACE {

constexpr int kStepKeys = 32;
constexpr int kRowsAtOnce = 4;

/// The vector whose lane i is the sum of the lanes of `vectors[i]`, which it overwrites.
HWY_INLINE Floats sum_each(Floats (&vectors)[kLanes]) {
#pragma GCC unroll 4
  for (int count = kLanes / 2; count > 0; count /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i) {
      const Floats low = vectors[2 * i];
      const Floats high = vectors[2 * i + 1];
      vectors[i] = hn::ConcatEven(kFloats, high, low) + hn::ConcatOdd(kFloats, high, low);
    }
  }
  return vectors[0];
}

// The places of up to kStepKeys keys, but for their head.
struct KeyStep {
  Span keys;
  Place places[kStepKeys];

  KeyStep(const Segment& segment, Span some_keys) : keys(some_keys) {
    for (int i = 0; i < keys.size(); ++i) {
      places[i] = segment.key_place(keys.begin + i);
    }
  }
  Place place(int key, int head) const { return {places[key].outer, places[key].token, head}; }
};

// Asks for one key and head's row at each call, in the order of their addresses.
class Prefetcher {
 public:
  Prefetcher(const Heads& tensor, const KeyStep& step, Span heads)
      : tensor_(tensor), step_(step), heads_(heads), head_(heads.begin) {}

  HWY_INLINE void next() {
    if (key_ >= step_.keys.size()) return;
    const auto* row = static_cast<const std::byte*>(tensor_.address(step_.place(key_, head_)));
    for (std::int64_t byte = 0; byte < float_bytes(tensor_.dtype, tensor_.width); byte += 64) {
      __builtin_prefetch(row + byte, /*for reading*/ 0, /*into L2*/ 2);
    }
    if (++head_ < heads_.end) return;
    head_ = heads_.begin;
    ++key_;
  }

 private:
  const Heads& tensor_;
  const KeyStep& step_;
  Span heads_;
  int head_;
  int key_ = 0;
};

template <typename T>
HWY_INLINE void add_dots(Sums queries, const T* key, int width, Floats (&dots)[kRowsAtOnce]) {
  for_each_vector(width, [&](std::int64_t i, std::int64_t count) HWY_ATTR {
    const Floats elements = load(key + i, count);
#pragma GCC unroll 4
    for (int row = 0; row < kRowsAtOnce; ++row) {
      dots[row] = hn::MulAdd(load(queries.row(row) + i), elements, dots[row]);
    }
  });
}

// Adds the weighted values to kVectors vectors of each row, from `column` on.
template <int kVectors, typename T>
HWY_INLINE void add_values(const T* const* values, int keys, Sums weights, Sums sums, int column,
                           int last_count) {
  Floats tile[kRowsAtOnce][kVectors];
  const auto for_each = [&](const auto& body) HWY_ATTR {
#pragma GCC unroll 16
    for (int i = 0; i < kRowsAtOnce * kVectors; ++i) {
      body(i % kRowsAtOnce, i / kRowsAtOnce, tile[i % kRowsAtOnce][i / kRowsAtOnce]);
    }
  };
  for_each([&](int row, int v, Floats& sum)
               HWY_ATTR { sum = load(sums.row(row) + column + v * kVector); });
  for (int key = 0; key < keys; ++key) {
    for_each([&](int row, int v, Floats& sum) HWY_ATTR {
      const Floats value =
          load(values[key] + column + v * kVector, v + 1 < kVectors ? kVector : last_count);
      sum = hn::MulAdd(splat(weights.row(row)[key]), value, sum);
    });
  }
  for_each([&](int row, int v, Floats& sum)
               HWY_ATTR { store(sum, sums.row(row) + column + v * kVector); });
}

class DecodeTask {
 public:
  DecodeTask(Carver& carver, const flash::ForwardJob& job, int heads)
      : job_(job),
        in_(job.in),
        q_(carver.sums(heads * kMaxDecodeRows, in_.q.width)),
        q_pos_(carver.sums(heads * kMaxDecodeRows, in_.q_pos.width)),
        sums_(carver.sums(heads * kMaxDecodeRows, in_.v.width)),
        scores_(carver.sums(kRowsAtOnce, kStepKeys)),
        softmax_(carver.array<RunningSoftmax>(heads * kMaxDecodeRows)) {}

  template <typename T>
  void run(std::int64_t sequence, Span heads, int split) {
    const Segment segment(in_.layout, sequence, 0);
    const Span rows = segment.rows();
    if (rows.empty() || !is_decoded(segment)) return;
    const Span keys = flash::split_of(segment.seen_keys(), split, job_.partials.splits, kStepKeys);
    for_each_row(sequence, heads, [&](const Segment& own, int row, int index) HWY_ATTR {
      start_row(own, row, index);
    });
    for (int i = 0; i < keys.tiles(kStepKeys); ++i) {
      const KeyStep step(segment, keys.tile(i, kStepKeys));
      const KeyStep next(segment, keys.tile(i + 1, kStepKeys));
      Prefetcher next_keys(in_.k, next, heads);
      Prefetcher next_values(in_.v, next, heads);
      for (int head = heads.begin; head < heads.end; ++head) {
        for (int group = 0; group < rows.tiles(kRowsAtOnce); ++group) {
          const int index = (head - heads.begin) * kMaxDecodeRows + group * kRowsAtOnce;
          score<T>(step, head, index, next_keys, next_values);
          weigh(segment, rows.tile(group, kRowsAtOnce), step.keys, index);
          add_weighted<T>(step, head, index);
        }
      }
    }
    for_each_row(sequence, heads, [&](const Segment& own, int row, int index) HWY_ATTR {
      if (row < rows.end)
        deliver_row(job_, own, row, split, softmax_[index].finished(), sums_.row(index));
    });
  }

 private:
  // Calls visit(segment, row, index in the task), for the rows that pad a segment too.
  template <typename Visit>
  void for_each_row(std::int64_t sequence, Span heads, const Visit& visit) const {
    for (int head = heads.begin; head < heads.end; ++head) {
      const Segment segment(in_.layout, sequence, head);
      for (int row = 0; row < kMaxDecodeRows; ++row) {
        visit(segment, row, (head - heads.begin) * kMaxDecodeRows + row);
      }
    }
  }

  void start_row(const Segment& segment, int row, int index) {
    const auto widen = [&](const Heads& from, float* to) HWY_ATTR {
      for (int i = 0; i < from.width; i += kVector) {
        const bool present = segment.rows().contains(row);
        store(present ? load(row_of(from.row(segment.row_place(row)), 0), i, from.width - i)
                      : splat(0.0f),
              to + i);
      }
    };
    widen(in_.q, q_.row(index));
    widen(in_.q_pos, q_pos_.row(index));
    std::fill_n(sums_.row(index), sums_.stride, 0.0f);
    softmax_[index].clear();
  }

  template <typename T>
  HWY_FLATTEN void score(const KeyStep& step, int head, int index, Prefetcher& next_keys,
                         Prefetcher& next_values) {
    for (int first = 0; first < step.keys.size(); first += kVector) {
      Floats spread[kRowsAtOnce][kLanes];  // each dot product, still spread over the lanes
      for (int i = 0; i < kVector; ++i) {
        next_keys.next();
        next_values.next();
        const Place place = step.place(std::min(first + i, step.keys.size() - 1), head);
        Floats dots[kRowsAtOnce] = {splat(0.0f), splat(0.0f), splat(0.0f), splat(0.0f)};
        add_dots(q_.from(index), in_.k.at<const T>(place), in_.k.width, dots);
        if (in_.k_pos)
          add_dots(q_pos_.from(index), in_.k_pos.at<const T>(place), in_.k_pos.width, dots);
#pragma GCC unroll 4
        for (int row = 0; row < kRowsAtOnce; ++row) {
          spread[row][i] = dots[row];
        }
      }
      for (int row = 0; row < kRowsAtOnce; ++row) {
        store(sum_each(spread[row]), scores_.row(row) + first);
      }
    }
  }

  void weigh(const Segment& segment, Span rows, Span keys, int index) {
    for (int i = 0; i < rows.size(); ++i) {
      const Span visible = (segment.visible_keys(rows.begin + i) & keys).counted_from(keys.begin);
      RunningSoftmax& softmax = softmax_[index + i];
      softmax.admit(scores_.row(i), keys.size(), visible, in_.scale * flash::kLog2E,
                    sums_.row(index + i), in_.v.width);
      softmax.weigh<false>(scores_.row(i), keys.size(), scores_.row(i));
    }
  }

  template <typename T>
  HWY_FLATTEN void add_weighted(const KeyStep& step, int head, int index) {
    const int keys = step.keys.size();
    const T* values[kStepKeys];
    for (int key = 0; key < keys; ++key) {
      values[key] = in_.v.at<const T>(step.place(key, head));
    }
    int column = 0;
    for (; column + kPanelWidth <= in_.v.width; column += kPanelWidth) {
      add_values<kTileVectors>(values, keys, scores_, sums_.from(index), column, kVector);
    }
    for (; column < in_.v.width; column += kVector) {
      add_values<1>(values, keys, scores_, sums_.from(index), column, in_.v.width - column);
    }
  }

  const flash::ForwardJob& job_;
  const flash::Operands& in_;
  Sums q_;  // these three are [heads * kMaxDecodeRows, width]
  Sums q_pos_;
  Sums sums_;
  Sums scores_;  // [kRowsAtOnce, kStepKeys], and then the weights
  RunningSoftmax* softmax_;
};

void streamed_forward(Context& ctx, const flash::ForwardJob& job) {
  constexpr std::int64_t kMaxTaskHeads = 16;
  const flash::Layout& layout = job.in.layout;
  const int splits = job.partials.splits;
  const std::int64_t histories = layout.queries.count * splits;
  const int task_heads = static_cast<int>(
      std::clamp<std::int64_t>(histories * layout.kv_heads / thread_count(ctx), 1,
                               std::min<std::int64_t>(layout.kv_heads, kMaxTaskHeads)));
  const Span heads{0, layout.kv_heads};
  const PerWorker<DecodeTask> workers(ctx, job, task_heads);
  note_kernel(ctx, "attention_decode");
  parallel_for(ctx, histories * heads.tiles(task_heads),
               [&](std::int64_t task, int worker) HWY_ATTR {
                 const std::int64_t history = task % histories;
                 visit_float(job.in.q.dtype, [&]<typename T>(T) {
                   workers.of(worker, job, task_heads)
                       .template run<T>(history / splits, heads.tile(task / histories, task_heads),
                                        history % splits);
                 });
               });
}

}  // namespace amaxis::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace amaxis::cpu {

HWY_EXPORT(streamed_forward);

void decode_forward(Context& ctx, const flash::ForwardJob& job) {
  AMAXIS_CPU_KERNEL(ctx, streamed_forward)(ctx, job);
}

}  // namespace amaxis::cpu
#endif
