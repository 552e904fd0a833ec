#include "amaxis/attention/internal/arguments.h"

#include <fmt/core.h>

#include <algorithm>

namespace amaxis::flash {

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
  if (options.window < -1) {
    check.refuse("window", "0 or more, or -1 for none", std::to_string(options.window));
  }
  if (options.window >= 0 && options.causal == Causal::none) {
    check.refuse("window", "none without a causal mask", std::to_string(options.window));
  }
  layout.causal = options.causal;
  layout.window = static_cast<int>(std::min(options.window, kMaxSequenceRows));
}

}  // namespace amaxis::flash
