#include "amaxis/attention/internal/page_tables.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <tuple>

namespace amaxis::flash {
namespace {

using Tables = PageTables<HostArray>;

void sort_queries(const PagedBatch& batch, Tables& tables) {
  tables.positions.assign(batch.query_position.begin(), batch.query_position.end());
  tables.query_index.resize(batch.query_sequence.size());
  std::iota(tables.query_index.begin(), tables.query_index.end(), 0);
  std::ranges::sort(tables.query_index, {}, [&](std::int32_t query) {
    return std::tuple(batch.query_sequence[query], batch.query_position[query], query);
  });

  tables.query_offsets.assign(batch.lengths.size() + 1, 0);
  tables.query_length.clear();
  tables.slots.assign(tables.query_index.size(), {});
  for (const std::int32_t query : tables.query_index) {
    const std::int32_t sequence = batch.query_sequence[query];
    const std::int32_t position = batch.query_position[query];
    ++tables.query_offsets[sequence + 1];
    tables.query_length.push_back(batch.lengths[sequence] == 0 ? 0 : position + 1);
    if (batch.lengths[sequence] == 0) continue;
    tables.slots[query] = {
        batch.page_table[sequence * batch.table_width + position / batch.page_size],
        static_cast<std::int32_t>(position % batch.page_size)};
  }
  std::partial_sum(tables.query_offsets.begin(), tables.query_offsets.end(),
                   tables.query_offsets.begin());
}

// Calls visit(sequence, entry, page, use) for each page that some query's history has.
template <typename Visit>
void for_each_use(const PagedBatch& batch, const Tables& tables, const Visit& visit) {
  for (std::int64_t sequence = 0; sequence < std::ssize(batch.lengths); ++sequence) {
    const std::int64_t end = tables.key_offsets[sequence + 1];
    std::int64_t entry = 0;
    for (std::int64_t key = tables.key_offsets[sequence]; key < end; key += batch.page_size) {
      visit(sequence, entry, batch.page_table[sequence * batch.table_width + entry],
            PageUse{key, std::min(batch.page_size, end - key)});
      ++entry;
    }
  }
}

}  // namespace

std::int64_t build_tables(const PagedBatch& batch, Tables& tables) {
  sort_queries(batch, tables);
  tables.copies.assign(batch.copies.begin(), batch.copies.end());
  tables.key_offsets.assign(1, 0);
  std::int64_t width = 0;
  for (std::size_t sequence = 0; sequence < batch.lengths.size(); ++sequence) {
    const bool has_queries = tables.query_offsets[sequence + 1] > tables.query_offsets[sequence];
    const std::int64_t keys = has_queries ? batch.lengths[sequence] : 0;
    tables.key_offsets.push_back(tables.key_offsets.back() + keys);
    width = std::max(width, ceil_div(keys, batch.page_size));
  }

  width = width > 0 ? static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(width)) : 0;

  // A counting sort by page. Filling moves each page's offset up to the next one's.
  tables.table.assign(batch.lengths.size() * width, 0);
  tables.use_offsets.assign(batch.pages + 2, 0);
  for_each_use(batch, tables, [&](std::int64_t sequence, std::int64_t entry, int page, PageUse) {
    tables.table[sequence * width + entry] = page;
    ++tables.use_offsets[page + 2];
  });
  std::partial_sum(tables.use_offsets.begin(), tables.use_offsets.end(),
                   tables.use_offsets.begin());
  tables.uses.resize(tables.table.size());
  for_each_use(batch, tables, [&](std::int64_t, std::int64_t, int page, PageUse use) {
    tables.uses[tables.use_offsets[page + 1]++] = use;
  });
  tables.use_offsets.pop_back();
  return width;
}

}  // namespace amaxis::flash
