#include <fmt/core.h>

#include <algorithm>

#include "amaxis/attention/internal/page_tables.h"
#include "amaxis/core/internal/head_arguments.h"

namespace amaxis::flash {
namespace {

void check_range(const Check& check, std::string_view name, std::int64_t value, std::int64_t least,
                 std::int64_t most) {
  if (value >= least && value <= most) return;
  check.refuse(name, fmt::format("{} to {}", least, most), std::to_string(value));
}

void check_sizes(const Check& check, const PagedBatch& batch) {
  check_range(check, "pages", batch.pages, 0, kMaxPages);
  check_range(check, "page_size", batch.page_size, 1, kMaxSequenceRows);
  check_range(check, "table_width", batch.table_width, 0, kMaxSequenceRows);
  check_range(check, "sequences", std::ssize(batch.lengths), 0, kMaxSequenceRows);
  check_range(check, "queries", std::ssize(batch.query_sequence), 0, kMaxSequenceRows);
  if (std::ssize(batch.page_table) != std::ssize(batch.lengths) * batch.table_width) {
    check.refuse("page_table",
                 fmt::format("{} sequences of {} entries", batch.lengths.size(), batch.table_width),
                 fmt::format("{} entries", batch.page_table.size()));
  }
  if (batch.query_position.size() != batch.query_sequence.size()) {
    check.refuse("query_position",
                 fmt::format("one for each of {} queries", batch.query_sequence.size()),
                 std::to_string(batch.query_position.size()));
  }
}

void check_history(const Check& check, const PagedBatch& batch, std::int32_t sequence,
                   PageMarks& marks) {
  const std::int64_t length = batch.lengths[sequence];
  if (length < 0 || length > kMaxSequenceRows) {
    check.refuse(fmt::format("lengths[{}]", sequence), "0 to 2^30", std::to_string(length));
  }
  const std::int64_t pages = ceil_div(length, batch.page_size);
  if (pages > batch.table_width) {
    check.refuse(
        "page_table",
        fmt::format("a width of {} for the {} tokens of sequence {}", pages, length, sequence),
        fmt::format("one too narrow, {}", batch.table_width));
  }
  for (std::int64_t i = 0; i < pages; ++i) {
    const std::int32_t page = batch.page_table[sequence * batch.table_width + i];
    const auto name = [&] { return fmt::format("page_table[{}, {}]", sequence, i); };
    if (page < 0 || page >= batch.pages) {
      check.refuse(name(), fmt::format("one of the cache's {} pages", batch.pages),
                   std::to_string(page));
    }
    if (marks.last_user[page] == sequence) {
      check.refuse(name(), "each page once in a history", fmt::format("page {} twice", page));
    }
    marks.last_user[page] = sequence;
    ++marks.users[page];
  }
}

void check_query(const Check& check, const PagedBatch& batch, std::size_t query) {
  const std::int32_t sequence = batch.query_sequence[query];
  if (sequence < 0 || sequence >= std::ssize(batch.lengths)) {
    check.refuse(fmt::format("query_sequence[{}]", query),
                 fmt::format("one of {} sequences", batch.lengths.size()),
                 std::to_string(sequence));
  }
  const std::int32_t position = batch.query_position[query];
  const std::int32_t length = batch.lengths[sequence];
  if (position < 0 || (length > 0 && position >= length)) {
    check.refuse(fmt::format("query_position[{}]", query),
                 fmt::format("a position below the length {} of sequence {}", length, sequence),
                 std::to_string(position));
  }
}

// Copies run side by side, so no page may be both written and used by another.
void check_copies(const Check& check, const PagedBatch& batch, PageMarks& marks) {
  constexpr std::int32_t kCopiedTo = -2;
  for (const PageCopy& copy : batch.copies) {
    check_range(check, "copies: from", copy.from, 0, batch.pages - 1);
    check_range(check, "copies: to", copy.to, 0, batch.pages - 1);
    check_range(check, "copies: tokens", copy.tokens, 0, batch.page_size);
    if (marks.last_user[copy.to] == kCopiedTo) {
      check.refuse("copies", "one copy to a page", fmt::format("two to page {}", copy.to));
    }
    if (marks.users[copy.to] > 1) {
      check.refuse("copies: to", "a page of at most one sequence",
                   fmt::format("the shared page {}", copy.to));
    }
    marks.last_user[copy.to] = kCopiedTo;
  }
  for (const PageCopy& copy : batch.copies) {
    if (marks.last_user[copy.from] != kCopiedTo) continue;
    check.refuse("copies", "sources that no copy writes", fmt::format("page {}", copy.from));
  }
}

}  // namespace

void check_batch(const Check& check, const PagedBatch& batch, PageMarks& marks) {
  check_sizes(check, batch);
  marks.last_user.assign(batch.pages, -1);
  marks.users.assign(batch.pages, 0);
  for (std::int32_t sequence = 0; sequence < std::ssize(batch.lengths); ++sequence) {
    check_history(check, batch, sequence, marks);
  }
  for (std::size_t query = 0; query < batch.query_sequence.size(); ++query) {
    check_query(check, batch, query);
  }
  check_copies(check, batch, marks);
}

std::string append_fault(const PagedBatch& batch, const PageMarks& marks,
                         const PageTables<HostArray>& tables) {
  std::int32_t previous = -1;
  for (const std::int32_t query : tables.query_index) {
    const std::int32_t sequence = batch.query_sequence[query];
    const std::int32_t position = batch.query_position[query];
    if (batch.lengths[sequence] == 0) {
      return fmt::format(
          "query_position[{}]: expected a position below the length 0 of sequence {}, got {}",
          query, sequence, position);
    }
    if (previous >= 0 && batch.query_sequence[previous] == sequence &&
        batch.query_position[previous] == position) {
      return fmt::format("queries {} and {} append to one slot, position {} of sequence {}",
                         previous, query, position, sequence);
    }
    if (marks.users[tables.slots[query].page] > 1) {
      return fmt::format("query {} appends to page {}, which is shared with another sequence",
                         query, tables.slots[query].page);
    }
    previous = query;
  }
  return {};
}

}  // namespace amaxis::flash
