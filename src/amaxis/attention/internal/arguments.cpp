#include "amaxis/attention/internal/arguments.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace amaxis::flash {
namespace {

// One number for each head, whatever the token.
Heads heads_of_vector(const TensorView& vector) {
  return {
      .data = vector.data(), .head_stride = vector.stride(0), .width = 1, .dtype = vector.dtype()};
}

}  // namespace

void check_head_counts(const Check& check, const TensorView& q, std::string_view k_name,
                       const TensorView& k, Layout& layout) {
  if (q.size(-2) % k.size(-2) != 0) {
    check.refuse(k_name, fmt::format("a number of heads that divides the {} of q", q.size(-2)),
                 "shape " + to_string(k.shape()));
  }
  const std::int64_t group = q.size(-2) / k.size(-2);
  if (layout.queries.longest > kMaxSequenceRows / group) {
    check.refuse("q", "at most 2^30 rows for each sequence and key head",
                 fmt::format("{} tokens of {} heads", layout.queries.longest, group));
  }
  layout.kv_heads = static_cast<int>(k.size(-2));
  layout.group = Divider(static_cast<int>(group));
}

void check_mask(const Check& check, const AttentionOptions& options, Layout& layout) {
  if (options.causal > Causal::bottom_right) {
    check.refuse("causal", "none, top_left or bottom_right",
                 std::to_string(static_cast<int>(options.causal)));
  }
  if (options.window != -1 && options.scores.window != -1) {
    check.refuse("window", "it or scores.window", "both");
  }
  const std::int64_t window = options.window != -1 ? options.window : options.scores.window;
  if (window < -1) check.refuse("window", "0 or more, or -1 for none", std::to_string(window));
  if (window >= 0 && options.causal == Causal::none) {
    check.refuse("window", "none without a causal mask", std::to_string(window));
  }
  layout.causal = options.causal;
  if (window >= 0) layout.reach = static_cast<int>(std::min(window, kMaxSequenceRows)) + 1;
}

SoftCap check_softcap(const Check& check, float softcap, float scale) {
  if (!std::isfinite(softcap) || softcap < 0.0f) {
    check.refuse("softcap", "a finite number above 0, or 0 for none", fmt::format("{}", softcap));
  }
  if (softcap == 0.0f) return {};
  // These bounds keep both numbers within FP32's range. The first changes no score below 2^52.
  constexpr float kLargest = std::numeric_limits<float>::max();
  const float limit = std::min(softcap, 0x1p64f);
  return {.limit = limit, .steepness = std::clamp(scale / limit, -kLargest, kLargest)};
}

void check_scores(const Check& check, const AttentionOptions& options, Operands& in) {
  const ScoreOptions& scores = options.scores;
  check_mask(check, options, in.layout);
  if (options.scale && scores.scale) check.refuse("scale", "it or scores.scale", "both");
  in.scale =
      check_scale(check, options.scale ? options.scale : scores.scale, in.q.width + in.q_pos.width);
  in.softcap = check_softcap(check, scores.softcap, in.scale);
  if (!scores.sinks) return;
  check.input("sinks", scores.sinks).dtype(DType::f32).shape({in.layout.heads()});
  in.sinks = heads_of_vector(scores.sinks);
}

Heads check_sink_gradient(const Check& check, const Output& gradient, const TensorView& sinks) {
  if (!gradient) return {};
  if (!sinks) {
    check.refuse("gradients.sinks", "none without sinks",
                 "shape " + to_string(gradient.tensor.shape()));
  }
  check.output("gradients.sinks", gradient.tensor).floating().shape(sinks.shape());
  Heads heads = heads_of_vector(gradient.tensor);
  heads.accumulate = gradient.accumulates;
  return heads;
}

}  // namespace amaxis::flash
