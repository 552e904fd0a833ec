#include "amaxis/attention/paged_cache.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <random>

#include "amaxis/core/error.h"
#include "support/device_test.h"
#include "support/heap_counter.h"

namespace amaxis::test {
namespace {

using enum DType;
using Sequence = PagedCache::Sequence;
using Extensions = std::vector<PagedCache::Extension>;

// A cache beside a plain list of each sequence's tokens. A token is a random number, stored as its
// key and its value.
struct ModelledCache {
  ModelledCache(Context& context, int pages, int page_size)
      : ctx(context), cache(pages, page_size), storage(cache.add_storage(ctx, f32, 1, 1, 1)) {}

  Sequence create() { return tokens.emplace(cache.create(), 0).first->first; }
  Sequence fork(Sequence parent) {
    return tokens.emplace(cache.fork(parent), tokens.at(parent)).first->first;
  }
  void truncate(Sequence sequence, std::int64_t length) {
    cache.truncate(sequence, length);
    tokens.at(sequence).resize(length);
  }
  void free(Sequence sequence) {
    cache.free(sequence);
    tokens.erase(sequence);
  }

  // Queries of zero attend to the mean of what they see, which shows any wrong token.
  void extend(const Extensions& extensions) {
    cache.extend(ctx, extensions, plan);
    std::vector<float> added;
    std::vector<float> positions;
    std::vector<double> means;
    for (const auto& [sequence, count] : extensions) {
      std::vector<float>& own = tokens.at(sequence);
      for (const float token : random_values(count, ++seed)) {
        positions.push_back(own.size());
        own.push_back(added.emplace_back(4 + token));
        means.push_back(std::accumulate(own.begin(), own.end(), 0.0) / own.size());
      }
      EXPECT_EQ(cache.length(sequence), std::ssize(own));
    }
    const Tensor rows = from_floats(ctx, added, f32, {std::ssize(added), 1, 1});
    const Tensor out(ctx, f32, rows.shape());
    paged_append(ctx, plan, {rows, rows}, storage);
    paged_attention(ctx, plan, {Tensor::zeros(ctx, f32, rows.shape()), storage.k, storage.v},
                    {out});
    EXPECT_EQ(to_floats(ctx, plan.positions()), positions);
    EXPECT_TRUE(is_close(to_floats(ctx, out), means, tolerance_of(f32)));
  }

  Context& ctx;
  PagedCache cache;
  KeyValue storage;
  PagedPlan plan;
  std::map<Sequence, std::vector<float>> tokens;
  std::uint32_t seed = 0;
};

class PagedCaches : public DeviceTest {};
AMAXIS_ON_EVERY_DEVICE(PagedCaches);

TEST_P(PagedCaches, PagesAreTakenSharedAndReturned) {
  ModelledCache model(ctx(), 8, 4);
  const Sequence parent = model.create();
  model.extend({{parent, 8}});
  const Sequence child = model.fork(parent);
  EXPECT_EQ(model.cache.free_pages(), 6);
  model.extend({{child, 1}, {parent, 0}});
  EXPECT_EQ(model.cache.free_pages(), 5) << "full pages are never copied";
  model.truncate(child, 3);
  EXPECT_EQ(model.cache.free_pages(), 6);
  model.extend({{child, 1}});
  EXPECT_EQ(model.cache.free_pages(), 5) << "the parent still has the first page";
  model.extend({{parent, 1}});
  model.free(parent);
  EXPECT_EQ(model.cache.free_pages(), 7);
  model.free(child);
  EXPECT_EQ(model.cache.free_pages(), 8);
}

TEST_P(PagedCaches, AllButTheLastHolderCopyAPageThatTheyExtendInOneCall) {
  ModelledCache model(ctx(), 4, 8);
  const Sequence parent = model.create();
  model.extend({{parent, 13}});
  const Sequence child = model.fork(parent);
  const Sequence shorter = model.fork(parent);
  model.truncate(shorter, 9);
  model.extend({{parent, 2}, {child, 1}, {shorter, 3}});
  EXPECT_EQ(model.cache.free_pages(), 0);
  model.extend({{shorter, 1}, {child, 1}, {parent, 1}});
}

TEST_P(PagedCaches, RefusalsChangeNothing) {
  ModelledCache model(ctx(), 3, 4);
  PagedCache& cache = model.cache;
  const Sequence parent = model.create();
  const Sequence freed = model.create();
  model.free(freed);
  model.extend({{parent, 6}});
  const Sequence child = model.fork(parent);
  EXPECT_REFUSED(model.extend({{parent, 7}}), "full", "2 more pages", "1 of 3");
  EXPECT_REFUSED(model.extend({{child, 1}, {parent, 3}}), "full", "copies");
  EXPECT_REFUSED(model.extend({{child, 1}, {child, 1}}), "twice");
  EXPECT_REFUSED(model.extend({{child, 1}, {parent, -1}}), "tokens");
  EXPECT_REFUSED(model.extend({{child, INT64_MAX}}), "tokens");
  EXPECT_REFUSED(model.extend({{child, 1}, {freed, 1}}), "freed");
  EXPECT_REFUSED(cache.fork(freed), "freed");
  EXPECT_REFUSED(cache.free(freed), "freed");
  EXPECT_REFUSED(cache.truncate(child, 7), "0 to 6");
  EXPECT_REFUSED(cache.truncate(child, -1), "0 to 6");
  EXPECT_REFUSED(PagedCache(0), "pages");
  EXPECT_REFUSED(PagedCache(4, 0), "page_size");
  EXPECT_EQ(cache.free_pages(), 1);
  EXPECT_EQ(model.plan.queries(), 6);
  model.extend({{child, 2}, {parent, 2}});
}

TEST_P(PagedCaches, ARandomWalkFollowsTheModel) {
  ModelledCache model(ctx(), 12, 3);
  std::mt19937 generator(1);
  int refusals = 0;
  for (int step = 0; step < (GetParam() == "cuda" ? 80 : 1000); ++step) {
    if (model.tokens.empty()) model.create();
    const auto& [sequence, tokens] =
        *std::next(model.tokens.begin(), generator() % model.tokens.size());
    const unsigned action = generator() % 8;
    if (action == 0 || model.tokens.size() > 5) {
      model.free(Sequence{sequence});
    } else if (action <= 2) {
      model.fork(sequence);
    } else if (action <= 4) {
      model.truncate(sequence, generator() % (tokens.size() + 1));
    } else {
      Extensions extensions;
      for (const auto& [other, unused] : model.tokens) {
        if (generator() % 3 != 0) extensions.push_back({other, std::int64_t(generator() % 6)});
      }
      std::shuffle(extensions.begin(), extensions.end(), generator);
      const std::int64_t free_pages = model.cache.free_pages();
      try {
        model.extend(extensions);
      } catch (const Error& error) {
        ASSERT_NE(std::string_view(error.what()).find("is full"), std::string_view::npos);
        ASSERT_EQ(model.cache.free_pages(), free_pages);
        ++refusals;
      }
    }
  }
  EXPECT_GT(refusals, 0);
  while (!model.tokens.empty()) {
    model.free(model.tokens.begin()->first);
  }
  EXPECT_EQ(model.cache.free_pages(), 12);
}

TEST_P(PagedCaches, DecodingTokenByTokenEqualsDenseAttention) {
  constexpr int kLength = 11;
  for (const DType dtype : {f32, bf16}) {
    const Tensor q = random(dtype, {2, kLength, 4, 16}, 1);
    const Tensor k = random(dtype, {2, kLength, 2, 16}, 2);
    const Tensor v = random(dtype, {2, kLength, 2, 8}, 3);
    const Tensor dense = poisoned(dtype, {2, kLength, 4, 8});
    const Tensor decoded = poisoned(dtype, dense.shape());
    attention(ctx(), {q, k, v}, {dense}, {.causal = Causal::top_left});

    PagedCache cache(6, 4);
    const KeyValue storage = cache.add_storage(ctx(), dtype, 2, 16, 8);
    const Extensions one_each = {{cache.create(), 1}, {cache.create(), 1}};
    PagedPlan plan;
    for (int i = 0; i < kLength; ++i) {
      cache.extend(ctx(), one_each, plan);
      paged_append(ctx(), plan, {k.select(1, i), v.select(1, i)}, storage);
      paged_attention(ctx(), plan, {q.select(1, i), storage.k, storage.v}, {decoded.select(1, i)});
    }
    EXPECT_TRUE(is_close(floats(decoded), floats(dense), 2 * tolerance_of(dtype)));
  }
}

// The prefix ends within a page, so its gradient comes through a shared page and through copies.
TEST_P(PagedCaches, ASharedPrefixGetsTheSummedGradientsOfFourDenseCopies) {
  for (const bool deterministic : {false, true}) {
    // Keys and values side by side: 6 tokens of the prefix, then 3 of each sequence.
    const auto halves = [](const TensorView& both) {
      return KeyValue{both.slice(-1, 0, 16), both.slice(-1, 16, 32)};
    };
    const Tensor prefix = random(f16, {6, 1, 32}, 1);
    const Tensor suffixes = random(f16, {12, 1, 32}, 2);
    const Tensor q = random(f16, {12, 2, 16}, 3);
    const Tensor dout = random(f16, q.shape(), 4);
    const Tensor out = poisoned(f16, q.shape());
    const Tensor lse = poisoned(f32, {12, 2});

    PagedCache cache(9, 4);
    const KeyValue storage = cache.add_storage(ctx(), f16, 1, 16, 16);
    const KeyValue d_cache = cache.add_storage(ctx(), f32, 1, 16, 16);
    const Sequence parent = cache.create();
    PagedPlan first;
    PagedPlan second;
    cache.extend(ctx(), {{parent, 6}}, first);
    cache.extend(
        ctx(),
        {{parent, 3}, {cache.fork(parent), 3}, {cache.fork(parent), 3}, {cache.fork(parent), 3}},
        second);
    paged_append(ctx(), first, halves(prefix), storage);
    paged_append(ctx(), second, halves(suffixes), storage);
    paged_attention(ctx(), second, {q, storage.k, storage.v}, {out, lse});
    paged_attention_backward(ctx(), second, {q, storage.k, storage.v}, {out, lse}, dout,
                             {{}, d_cache.k, d_cache.v}, {.deterministic = deterministic});
    const Tensor d_prefix = poisoned(f32, prefix.shape());
    const Tensor d_suffixes = poisoned(f32, suffixes.shape());
    paged_append_backward(ctx(), second, d_cache, halves(d_suffixes));
    paged_append_backward(ctx(), first, d_cache, halves(d_prefix));

    const Tensor whole(ctx(), f16, {1, 9, 1, 32});
    const Tensor d_whole = Tensor::zeros(ctx(), f32, whole.shape());
    const auto [k, v] = halves(whole);
    const auto [dk, dv] = halves(d_whole);
    for (int i = 0; i < 4; ++i) {
      const auto own = [&](const TensorView& all) { return all.slice(0, 3 * i, 3 * i + 3); };
      const auto batched = [&](const TensorView& all) { return own(all).reshape({1, 3, 2, 16}); };
      copy(ctx(), prefix, whole.select(0, 0).slice(0, 0, 6));
      copy(ctx(), own(suffixes), whole.select(0, 0).slice(0, 6, 9));
      const TensorView d_suffix = d_whole.select(0, 0).slice(0, 6, 9);
      zero(ctx(), d_suffix);
      const AttentionResults results{batched(out), own(lse).reshape({1, 3, 2})};
      attention(ctx(), {batched(q), k, v}, results, {.causal = Causal::bottom_right});
      attention_backward(ctx(), {batched(q), k, v}, results, batched(dout),
                         {{}, accumulate(dk), accumulate(dv)}, {.causal = Causal::bottom_right});
      EXPECT_TRUE(is_close(floats(own(d_suffixes)), floats(d_suffix), tolerance_of(f16)));
    }
    EXPECT_TRUE(is_close(floats(d_prefix), floats(d_whole.slice(1, 0, 6)), tolerance_of(f16)));
  }
}

TEST_P(PagedCaches, ASteadyLoopNeitherAllocatesNorSynchronizes) {
  PagedCache cache(8, 2);
  const KeyValue storage = cache.add_storage(ctx(), bf16, 1, 8, 8);
  const Tensor rows = random(bf16, {1, 1, 8}, 1);
  const Tensor out = poisoned(bf16, rows.shape());
  const Sequence sequence = cache.create();
  PagedPlan plan;
  const auto generate = [&] {
    cache.truncate(sequence, 0);
    for (int i = 0; i < 9; ++i) {
      cache.extend(ctx(), {{sequence, 1}}, plan);
      paged_append(ctx(), plan, {rows, rows}, storage);
      paged_attention(ctx(), plan, {rows, storage.k, storage.v}, {out}, {.splits = 2});
    }
  };
  generate();
  const ContextStats before = ctx().stats();
  const std::int64_t heap_before = heap_allocations();
  generate();
  // The CUDA driver and the emulator use the heap themselves.
  EXPECT_TRUE(GetParam() == "cuda" || heap_allocations() == heap_before);
  EXPECT_EQ(ctx().stats().system_allocations, before.system_allocations);
  EXPECT_EQ(ctx().stats().host_synchronizations, before.host_synchronizations);
  EXPECT_EQ(floats(out), floats(rows));
}

}  // namespace
}  // namespace amaxis::test
