#include <utility>
#include "amaxis/core/cuda/rows.h"
#include "amaxis/core/internal/context_impl.h"
#include "amaxis/core/tensor.h"
#include "amaxis/layers/internal/embedding_job.h"

namespace amaxis::cuda {
namespace {

template <class Packet>
__global__ void embedding_kernel(EmbeddingJob job) {
  constexpr int kWidth = Packet::kWidth;
  for_each_group<kWidth>(job.y.matrix, [&](std::int64_t token, std::int64_t column) {
    const std::int64_t id = job.ids[token];
    const auto entry = is_within(id, job.table.rows)
                           ? Packet::fetch(job.table, id, column).widen()
                           : make_group<kWidth>([](int) { return float_of(kNanBits); });
    emit(entry, job.y, token, column);
  });
}

constexpr int kSortThreads = 128;
constexpr int kRunsPerMerge = 8;

__device__ std::int64_t thread_index() {
  return std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

__global__ void list_lookups_kernel(Indices ids, std::int64_t tokens, Lookup* lookups) {
  const std::int64_t token = thread_index();
  if (token < tokens) lookups[token] = {ids[token], token};
}

__device__ std::int64_t count_below(Lookup key, const Lookup* sorted, std::int64_t count) {
  std::int64_t low = 0;
  while (low < count) {
    const std::int64_t middle = (low + count) / 2;
    if (sorted[middle] < key) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

// Merges sorted runs, kRunsPerMerge at a time. No two lookups are equal, so the place of each is
// the number of smaller ones in those runs.
__global__ void merge_lookups_kernel(const Lookup* from, Lookup* to, std::int64_t tokens,
                                     std::int64_t run) {
  const std::int64_t index = thread_index();
  if (index >= tokens) return;
  const Lookup key = from[index];
  const std::int64_t first = index - index % (run * kRunsPerMerge);
  const std::int64_t end = min(tokens, first + run * kRunsPerMerge);
  std::int64_t place = first;
  for (std::int64_t start = first; start < end; start += run) {
    place += count_below(key, from + start, min(run, end - start));
  }
  to[place] = key;
}

// Returns whichever of the two buffers ends up sorted.
const Lookup* sort_lookups(Context& ctx, Indices ids, std::int64_t tokens, Lookup* lookups,
                           Lookup* spare) {
  const LaunchShape shape{.grid = static_cast<unsigned>(ceil_div(tokens, kSortThreads)),
                          .block = kSortThreads};
  launch(ctx, "list_lookups", list_lookups_kernel, shape, ids, tokens, lookups);
  for (std::int64_t run = 1; run < tokens; run *= kRunsPerMerge) {
    launch(ctx, "merge_lookups", merge_lookups_kernel, shape, lookups, spare, tokens, run);
    std::swap(lookups, spare);
  }
  return lookups;
}

// Sums one group of dy over the lookups that share the id of `sorted[first]`, in order. Several
// are fetched at once, because a frequent token makes a long run.
template <class Packet>
__device__ __forceinline__ Group<Packet::kWidth> sum_run(const Matrix& dy, const Lookup* sorted,
                                                         std::int64_t first, std::int64_t column) {
  constexpr int kBatch = 8;
  const std::int64_t id = sorted[first].id;
  Group<Packet::kWidth> sum = {};
  for (int found = kBatch; found == kBatch; first += kBatch) {
    std::int64_t tokens[kBatch];
    found = 0;
    unrolled<kBatch>([&](int k) {
      const Lookup lookup = sorted[min(first + k, dy.rows - 1)];
      tokens[k] = lookup.token;
      found += first + k < dy.rows && lookup.id == id;
    });
    Packet packets[kBatch] = {};
    unrolled<kBatch>([&](int k) {
      if (k < found) packets[k] = Packet::fetch(dy, tokens[k], column);
    });
    unrolled<kBatch>([&](int k) {
      const auto terms = packets[k].widen();
      unrolled<Packet::kWidth>([&](int i) { sum[i] += terms[i]; });
    });
  }
  return sum;
}

template <class Packet>
__global__ void embedding_backward_kernel(EmbeddingBackwardJob job, const Lookup* sorted) {
  for_each_group<Packet::kWidth>(job.dy, [&](std::int64_t place, std::int64_t column) {
    const std::int64_t id = sorted[place].id;
    const bool starts_run = place == 0 || sorted[place - 1].id != id;
    if (!starts_run || !is_within(id, job.dtable.matrix.rows)) return;
    emit(sum_run<Packet>(job.dy, sorted, place, column), job.dtable, id, column);
  });
}

}  // namespace

void embedding(Context& ctx, const EmbeddingJob& job) {
  with_packet(job.table, {job.y.matrix}, [&]<class Packet>(Packet) {
    launch(ctx, "embedding", embedding_kernel<Packet>,
           elementwise_shape(ctx, job.y.matrix.elements() / Packet::kWidth), job);
  });
}

void embedding_backward(Context& ctx, const EmbeddingBackwardJob& job) {
  const std::int64_t tokens = job.dy.rows;
  const Tensor memory(ctx, DType::u8, {2, tokens, sizeof(Lookup)});
  auto* lookups = memory.data<Lookup>();
  const Lookup* sorted = sort_lookups(ctx, job.ids, tokens, lookups, lookups + tokens);

  const Matrix& dtable = job.dtable.matrix;
  if (!job.dtable.accumulate) {
    runtime(ctx).zero(dtable.data, dtable.elements() * size_of(dtable.dtype));
  }
  with_packet(job.dy, {dtable}, [&]<class Packet>(Packet) {
    launch(ctx, "embedding_backward", embedding_backward_kernel<Packet>,
           elementwise_shape(ctx, job.dy.elements() / Packet::kWidth), job, sorted);
  });
}

}  // namespace amaxis::cuda
