// Streams keys and values straight from memory. A task takes several key heads of one sequence, and
// all of them for a few tokens at a time, so that it reads each page in the order of its addresses.
#include "amaxis/attention/cpu/decode.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "amaxis/attention/cpu/decode.cpp"
#include <hwy/foreach_target.h>

#include "amaxis/attention/cpu/decode_tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace amaxis::cpu::HWY_NAMESPACE {

// Keys between two updates of the softmax.
constexpr int kStepKeys = 128;

// One tensor's rows for a step's keys and a few more. Past the last key, that one repeats.
template <typename T>
class StepRows {
 public:
  static constexpr int kLocated = kStepKeys + kKeysAhead;

  StepRows(const Heads& tensor, const Place (&places)[kLocated]) : tensor_(tensor) {
    for (int key = 0; tensor && key < kLocated; ++key) {
      rows_[key] = tensor.at<const T>(places[key]);
    }
  }

  HWY_INLINE KeyRows<T> from(int key, int head) const {
    return {rows_ + key, head * tensor_.head_stride, tensor_.width};
  }

 private:
  const Heads& tensor_;
  const T* rows_[kLocated];
};

class DecodeTask {
 public:
  DecodeTask(Carver& carver, const flash::ForwardJob& job, int heads)
      : job_(job),
        in_(job.in),
        q_(carver.sums(heads * kMaxDecodeRows, in_.q.width)),
        q_pos_(carver.sums(heads * kMaxDecodeRows, in_.q_pos.width)),
        sums_(carver.sums(heads * kMaxDecodeRows, in_.v.width)),
        scores_(carver.sums(heads * kMaxDecodeRows, kStepKeys)),
        softmax_(carver.array<RunningSoftmax>(heads * kMaxDecodeRows)),
        scales_(carver, in_, heads, kStepKeys),
        positional_(carver.sums(in_.scales.k_pos ? heads * kMaxDecodeRows : 0, kStepKeys)) {}

  template <typename T, bool kPairs>
  void run(std::int64_t sequence, Span heads, int split) {
    constexpr bool kCodes = std::is_same_v<T, E4m3>;
    const Segment segment(in_.layout, sequence, 0);
    const Span rows = segment.rows();
    if (rows.empty() || !is_decoded(segment)) return;
    const Span keys = flash::split_of(segment.seen_keys(), split, job_.partials.splits, kKeyPiece);
    for_each_row(sequence, heads, [&](const Segment& own, int row, int index) HWY_ATTR {
      start_row(own, row, index, kPairs && !kCodes);
      if constexpr (kPairs && kCodes) {
        store_left_row<true>(q_.row(index), in_.q.width, q_.row(index));
        store_left_row<true>(q_pos_.row(index), in_.q_pos.width, q_pos_.row(index));
      }
    });
    for (int i = 0; i < keys.tiles(kStepKeys); ++i) {
      const Span step = keys.tile(i, kStepKeys);
      Place places[StepRows<T>::kLocated];
      for (int key = 0; key < std::ssize(places); ++key) {
        places[key] = segment.key_place(std::min(step.begin + key, keys.end - 1));
      }
      const Work work{heads, rows.size(), step.size()};
      const auto of_first_head = [&](int key) {
        return Place{places[key].outer, places[key].token, heads.begin};
      };
      if constexpr (kCodes) scales_.prefetch(step.size(), of_first_head);
      score<T, kPairs>(work, {in_.k, places}, {in_.k_pos, places});
      if constexpr (kCodes) {
        scales_.gather(heads.size(), step.size(), of_first_head, kPairs ? 1.0f : kE4m3Shrinkage);
      }
      weigh(work, segment, step, kPairs);
      add_weighted<T, kPairs>(work, {in_.v, places});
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

  void start_row(const Segment& segment, int row, int index, bool pairs) {
    const auto fetch = [&](const Heads& from, float* to) HWY_ATTR {
      std::fill_n(to, round_up(from.width, kLanes), 0.0f);
      if (!from || !segment.rows().contains(row)) return;
      const Row source = row_of(from.row(segment.row_place(row)), 0);
      for_each_vector(from.width, [&](std::int64_t i, std::int64_t count) HWY_ATTR {
        emit(load(source, i, count), Row{to, pairs ? DType::bf16 : DType::f32}, i, count);
      });
    };
    fetch(in_.q, q_.row(index));
    fetch(in_.q_pos, q_pos_.row(index));
    std::fill_n(sums_.row(index), sums_.stride, 0.0f);
    softmax_[index].clear();
  }

  struct Work {
    Span heads;
    int rows;
    int keys;

    // Calls visit(first key, head, first row in the task) in the order of the keys' addresses.
    template <typename Visit>
    HWY_INLINE void for_each_tile(const Visit& visit) const {
      for (int key = 0; key < keys; key += kKeysAtOnce) {
        for (int head = heads.begin; head < heads.end; ++head) {
          for (int row = 0; row < rows; row += kRowsAtOnce) {
            visit(key, head, (head - heads.begin) * kMaxDecodeRows + row);
          }
        }
      }
    }
  };

  template <typename T, bool kPairs>
  HWY_NOINLINE HWY_FLATTEN void score(Work work, const StepRows<T>& k, const StepRows<T>& k_pos) {
    work.for_each_tile([&](int key, int head, int row) HWY_ATTR {
      DotTile tile;
      tile.add<kPairs>(q_.from(row), k.from(key, head));
      Sums products = scores_;
      if (in_.k_pos) {
        if constexpr (std::is_same_v<T, E4m3>) {  // the two parts have scales of their own
          tile.store_sums(scores_.from(row, key));
          tile = DotTile();
          products = positional_;
        }
        tile.add<kPairs>(q_pos_.from(row), k_pos.from(key, head));
      }
      tile.store_sums(products.from(row, key));
    });
  }

  void weigh(Work work, const Segment& segment, Span keys, bool pairs) {
    for (int row = 0; row < work.rows; ++row) {
      const Span visible = (segment.visible_keys(row) & keys).counted_from(keys.begin);
      for (int i = row; i < work.heads.size() * kMaxDecodeRows; i += kMaxDecodeRows) {
        const int head = i / kMaxDecodeRows;
        if (in_.has_codes()) scales_.scale_products(head, {0, work.keys}, scores_, positional_, i);
        softmax_[i].admit(in_, scores_.row(i), work.keys, visible, sums_.row(i));
        softmax_[i].weigh<false>(scores_.row(i), work.keys, scores_.row(i));
        if (in_.has_codes()) scales_.scale_weights(head, {0, work.keys}, scores_.row(i));
        for (int key = 0; pairs && key < work.keys; key += kVector) {
          store(load(scores_.row(i) + key), reinterpret_cast<Bf16*>(scores_.row(i)) + key);
        }
      }
    }
  }

  template <typename T, bool kPairs>
  HWY_NOINLINE HWY_FLATTEN void add_weighted(Work work, const StepRows<T>& v) {
    work.for_each_tile([&](int key, int head, int row) HWY_ATTR {
      if constexpr (kPairs) {
        add_weighted_pairs(scores_.from(row, key / 2), v.from(key, head), sums_.from(row));
      } else {
        add_weighted_values(scores_.from(row, key), v.from(key, head), sums_.from(row));
      }
    });
  }

  const flash::ForwardJob& job_;
  const flash::Operands& in_;
  Sums q_;  // these four have kMaxDecodeRows rows for each head
  Sums q_pos_;
  Sums sums_;
  Sums scores_;  // and then the weights
  RunningSoftmax* softmax_;
  KeyScales scales_;
  Sums positional_;  // as the scores: MLA's products with the positional codes
};

auto choose_run(const Context& ctx, const flash::Operands& in) {
  const bool pairs = in.product_dtype() == DType::bf16 &&
                     target_of(ctx).engine == Engine::bf16_dot &&
                     (in.k.width | in.k_pos.width | in.v.width) % (2 * kVector) == 0;
  if (in.has_codes()) {
    return pairs && has_code_shuffles() ? &DecodeTask::run<E4m3, kMayHavePairs>
                                        : &DecodeTask::run<E4m3, false>;
  }
  if (in.k.dtype == DType::f32) return &DecodeTask::run<float, false>;
  if (in.k.dtype == DType::f16) return &DecodeTask::run<F16, false>;
  return pairs ? &DecodeTask::run<Bf16, kMayHavePairs> : &DecodeTask::run<Bf16, false>;
}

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
  const auto run = choose_run(ctx, job.in);
  note_kernel(ctx, "attention_decode");
  parallel_for(ctx, histories * heads.tiles(task_heads),
               [&](std::int64_t task, int worker) HWY_ATTR {
                 const std::int64_t history = task % histories;
                 (workers.of(worker, job, task_heads).*run)(
                     history / splits, heads.tile(task / histories, task_heads), history % splits);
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
