#pragma once

// Where queries and keys are, and which see which. Dense and paged attention differ only here.

#include <algorithm>
#include <cstdint>

#include "amaxis/attention/attention.h"
#include "amaxis/core/internal/heads.h"
#include "amaxis/core/internal/sequences.h"

namespace amaxis::flash {

/// From `begin` up to but excluding `end`.
struct Span {
  int begin = 0;
  int end = 0;

  AMAXIS_PORTABLE int size() const { return end - begin; }
  AMAXIS_PORTABLE bool empty() const { return end <= begin; }
  AMAXIS_PORTABLE bool contains(int index) const { return begin <= index && index < end; }
  AMAXIS_PORTABLE bool contains(Span other) const {
    return begin <= other.begin && other.end <= end;
  }
  AMAXIS_PORTABLE Span counted_from(int origin) const { return {begin - origin, end - origin}; }
  /// The indices that are in both.
  AMAXIS_PORTABLE Span operator&(Span other) const {
    return {begin > other.begin ? begin : other.begin, end < other.end ? end : other.end};
  }
  /// The `index`th run of `count` indices; the last is cut short, and later ones are empty.
  AMAXIS_PORTABLE Span tile(int index, int count) const {
    return Span{begin + index * count, begin + index * count + count} & *this;
  }
  AMAXIS_PORTABLE int tiles(int count) const { return empty() ? 0 : (size() + count - 1) / count; }
};

/// The tables of a paged plan. Queries are numbered as sorted by sequence and position.
struct Pages {
  const std::int32_t* table = nullptr;  // [sequences, table_width]; null for dense attention
  std::int64_t table_width = 0;
  Divider page_size;
  const std::int32_t* query_index = nullptr;   // each query's token in the caller's tensors
  const std::int32_t* query_length = nullptr;  // how many keys each sees under a causal mask
};

struct Layout {
  Sequences queries;
  Sequences keys;
  int kv_heads = 1;
  Divider group;  // query heads for each of them
  Causal causal = Causal::none;
  // The most keys that a query sees: its window and one more. No window is the largest reach, so
  // that the kernels' inner loops need no test for one.
  int reach = INT32_MAX;
  Pages pages;

  bool has_window() const { return reach < INT32_MAX; }
  AMAXIS_PORTABLE bool is_paged() const { return pages.table != nullptr; }
  AMAXIS_PORTABLE std::int64_t rows() const { return queries.tokens * group.divisor() * kv_heads; }
  AMAXIS_PORTABLE int heads() const { return group.divisor() * kv_heads; }
  /// As Segment's, for a token that is counted through all sequences.
  AMAXIS_PORTABLE std::int64_t workspace_row(std::int64_t token, int head) const {
    return (group.quotient(head) * queries.tokens + token) * group.divisor() +
           group.remainder(head);
  }
  /// In rows.
  std::int64_t longest_segment() const { return queries.longest * group.divisor(); }
  /// How many keys a sequence's queries see together, at most if they are consecutive.
  std::int64_t longest_visible() const {
    return std::min(keys.longest, queries.longest + reach - 1);
  }
};

/// One sequence and one key head. Its rows are (query, head of the group) pairs, so all those heads
/// share each read of the keys. Both ends of a row's visible keys never fall from row to row.
class Segment {
 public:
  struct Extents {
    std::int64_t sequence;
    std::int64_t first_query;
    std::int64_t first_key;
    int kv_head;
    int queries;
    int keys;
  };

  AMAXIS_PORTABLE Segment(const Layout& layout, const Extents& extents)
      : layout_(layout), own_(extents) {}
  AMAXIS_PORTABLE Segment(const Layout& layout, std::int64_t sequence, int kv_head)
      : layout_(layout),
        own_{.sequence = sequence,
             .first_query = layout.queries.first_token(sequence),
             .first_key = layout.keys.offsets != nullptr ? layout.keys.offsets[sequence] : 0,
             .kv_head = kv_head,
             .queries = layout.queries.length(sequence),
             .keys = layout.keys.length(sequence)} {}

  AMAXIS_PORTABLE const Extents& extents() const { return own_; }
  AMAXIS_PORTABLE Span rows() const { return {0, own_.queries * layout_.group.divisor()}; }
  AMAXIS_PORTABLE Span keys() const { return {0, own_.keys}; }

  AMAXIS_PORTABLE int head_of(int row) const {
    return own_.kv_head * layout_.group.divisor() + layout_.group.remainder(row);
  }

  AMAXIS_PORTABLE Place row_place(int row) const {
    const int query = layout_.group.quotient(row);
    const int head = head_of(row);
    if (layout_.queries.offsets == nullptr) return {own_.sequence, query, head};
    const std::int64_t token = own_.first_query + query;
    return {own_.sequence, layout_.is_paged() ? layout_.pages.query_index[token] : token, head};
  }

  AMAXIS_PORTABLE Place key_place(int key) const {
    if (!layout_.is_paged()) return flat_key_place(key);
    const Pages& pages = layout_.pages;
    const std::int32_t* history = pages.table + own_.sequence * pages.table_width;
    return {history[pages.page_size.quotient(key)], pages.page_size.remainder(key), own_.kv_head};
  }

  /// Also where key gradients go: sequences may share pages, so theirs start in a packed workspace.
  AMAXIS_PORTABLE Place flat_key_place(int key) const {
    return {own_.sequence, own_.first_key + key, own_.kv_head};
  }

  /// A row's number in workspaces, below `Layout::rows()`. A segment's rows are consecutive.
  AMAXIS_PORTABLE std::int64_t workspace_row(int row) const {
    return (own_.kv_head * layout_.queries.tokens + own_.first_query) * layout_.group.divisor() +
           row;
  }

  AMAXIS_PORTABLE Span visible_keys(int row) const {
    const int query = layout_.group.quotient(row);
    if (layout_.causal == Causal::none) return keys();
    const int end = causal_end(query);
    const int first = end - layout_.reach;
    return {first > 0 ? first : 0, end};
  }

  /// These two take at least one row.
  AMAXIS_PORTABLE Span keys_seen_by_any(Span some_rows) const {
    return {visible_keys(some_rows.begin).begin, visible_keys(some_rows.end - 1).end};
  }
  AMAXIS_PORTABLE Span keys_seen_by_all(Span some_rows) const {
    return {visible_keys(some_rows.end - 1).begin, visible_keys(some_rows.begin).end};
  }

  AMAXIS_PORTABLE Span seen_keys() const {
    return own_.queries > 0 ? keys_seen_by_any(rows()) : Span{};
  }

  /// The rows that see any of some keys.
  AMAXIS_PORTABLE Span rows_seeing(Span some_keys) const {
    if (some_keys.empty()) return {};
    const auto reaches = [&](int row) { return visible_keys(row).end > some_keys.begin; };
    const auto has_passed = [&](int row) { return visible_keys(row).begin >= some_keys.end; };
    return {first_where(rows().end, reaches), first_where(rows().end, has_passed)};
  }

 private:
  // How many keys a causal mask lets a query see.
  AMAXIS_PORTABLE int causal_end(int query) const {
    if (layout_.is_paged()) return layout_.pages.query_length[own_.first_query + query];
    const int diagonal =
        layout_.causal == Causal::top_left ? query : query + own_.keys - own_.queries;
    return diagonal < 0 ? 0 : diagonal < own_.keys ? diagonal + 1 : own_.keys;
  }

  const Layout& layout_;
  Extents own_;
};

/// One block's or task's share of a segment: some of its rows, or some of its keys. May be empty.
struct Share {
  Segment segment;
  Span span;
};

inline std::int64_t row_shares(const Layout& layout, int size) {
  return layout.queries.tiles(size, layout.group.divisor()) * layout.kv_heads;
}

inline std::int64_t key_shares(const Layout& layout, int size) {
  return layout.keys.tiles(size) * layout.kv_heads;
}

/// Later rows come first, because under a causal mask they take longest.
AMAXIS_PORTABLE Share row_share(const Layout& layout, std::int64_t index, int size) {
  const TileIndex at =
      layout.queries.find_tile(index / layout.kv_heads, size, layout.group.divisor());
  const Segment segment(layout, at.sequence, static_cast<int>(index % layout.kv_heads));
  const int tile = segment.rows().tiles(size) - 1 - at.tile;
  return {segment, tile < 0 ? Span{} : segment.rows().tile(tile, size)};
}

AMAXIS_PORTABLE Share key_share(const Layout& layout, std::int64_t index, int size) {
  const TileIndex at = layout.keys.find_tile(index / layout.kv_heads, size);
  const Segment segment(layout, at.sequence, static_cast<int>(index % layout.kv_heads));
  return {segment, segment.keys().tile(at.tile, size)};
}

/// Part `index` of `parts` nearly equal ones, cut between tiles of `size` keys.
AMAXIS_PORTABLE Span split_of(Span keys, int index, int parts, int size) {
  return keys.tile(index, (keys.tiles(size) + parts - 1) / parts * size);
}

}  // namespace amaxis::flash
