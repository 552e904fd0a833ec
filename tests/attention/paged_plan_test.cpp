// Plans, appends, and the refusals of the paged calls.
#include "attention/paged_problem.h"

namespace amaxis::test {
namespace {

using enum DType;
using enum PagedProblem::Input;

// Histories of 6 and 5 tokens that share page 3, each with a query at its end.
HostBatch two_histories() {
  return {5, 4, {3, 0, -1, 3, 2, -1}, 3, {6, 5}, {1, 0}, {4, 5}};
}

class PagedPlans : public DeviceTest {};
AMAXIS_ON_EVERY_DEVICE(PagedPlans);

TEST_P(PagedPlans, BadMetadataIsRefusedAndLeavesThePlanAsItWas) {
  PagedProblem problem(ctx(), two_histories(), {2, 1, 4, 4}, f32);
  const std::vector<float> before = problem.all_results();
  const auto refuses = [&]<typename T>(T HostBatch::* field, const std::type_identity_t<T>& value,
                                       std::string_view words) {
    HostBatch batch = two_histories();
    batch.*field = value;
    EXPECT_REFUSED(problem.plan.update(ctx(), batch), "PagedPlan", words);
  };
  refuses(&HostBatch::pages, -1, "pages: expected 0 to");
  refuses(&HostBatch::pages, 3, "page_table[0, 0]");
  refuses(&HostBatch::page_size, 0, "page_size");
  refuses(&HostBatch::page_table, {3, 0, 1, 3, -1, 1}, "page_table[1, 1]");
  refuses(&HostBatch::page_table, {3, 0, 1, 2, 2, 1}, "page 2 twice");
  refuses(&HostBatch::table_width, 2, "2 sequences of 2 entries");
  refuses(&HostBatch::table_width, -1, "table_width");
  refuses(&HostBatch::lengths, {6, 13}, "too narrow");
  refuses(&HostBatch::lengths, {6, -1}, "lengths[1]");
  refuses(&HostBatch::query_sequence, {1, 2}, "query_sequence[1]");
  refuses(&HostBatch::query_sequence, {-1, 0}, "query_sequence[0]");
  refuses(&HostBatch::query_position, {5, 5}, "query_position[0]");
  refuses(&HostBatch::query_position, {4, -1}, "query_position[1]");
  refuses(&HostBatch::query_position, {4}, "one for each of 2 queries");
  refuses(&HostBatch::copies, {{5, 0, 1}}, "copies: from");
  refuses(&HostBatch::copies, {{1, -1, 1}}, "copies: to");
  refuses(&HostBatch::copies, {{1, 0, 5}}, "copies: tokens");
  refuses(&HostBatch::copies, {{1, 0, 1}, {4, 0, 1}}, "two to page 0");
  refuses(&HostBatch::copies, {{1, 0, 1}, {0, 2, 1}}, "sources that no copy writes");
  EXPECT_EQ(floats(problem.plan.positions()), (std::vector<float>{4, 5}));
  EXPECT_TRUE(is_identical(problem.all_results(), before));
}

TEST_P(PagedPlans, UnsafeAppendsAreRefusedAndWriteNothing) {
  const Tensor k = Tensor::zeros(ctx(), f32, {5, 4, 1, 2});
  const Tensor v = Tensor::zeros(ctx(), f32, k.shape());
  const Tensor k_rows = random(f32, {2, 1, 2}, 1);
  const Tensor v_rows = random(f32, {2, 1, 2}, 2);
  const auto refuses = [&](const HostBatch& batch, std::string_view words) {
    const PagedPlan plan(ctx(), batch);
    EXPECT_REFUSED(paged_append(ctx(), plan, {k_rows, v_rows}, {k, v}), words);
    EXPECT_REFUSED(paged_append_backward(ctx(), plan, {k, v}, {k_rows, v_rows}), words);
  };
  refuses({5, 4, {3, 0, 3, 2}, 2, {6, 5}, {0, 0}, {5, 5}}, "append to one slot");
  refuses({5, 4, {3, 0, 3, 2}, 2, {6, 5}, {0, 0}, {5, 3}}, "page 3, which is shared");
  refuses({5, 4, {3, 0, 3, 2}, 2, {6, 0}, {0, 1}, {5, 0}}, "below the length 0");
  EXPECT_EQ(floats(k), std::vector<float>(40, 0.0f));
  EXPECT_EQ(floats(v), std::vector<float>(40, 0.0f));
}

TEST_P(PagedPlans, TensorsThatDoNotSuitThePlanAreRefused) {
  const PagedProblem problem(ctx(), two_histories(), {4, 2, 8, 8}, f32);
  const auto [q, k, v] = problem.gqa_inputs();
  const auto run = [&](const PagedInputs& inputs, const PagedOptions& options = {}) {
    paged_attention(ctx(), problem.plan, inputs, {problem.out}, options);
  };
  EXPECT_REFUSED(paged_attention(ctx(), PagedPlan(), {q, k, v}, {problem.out}), "an empty one");
  EXPECT_REFUSED(run({q.slice(0, 0, 1), k, v}), "q", "2 queries");
  EXPECT_REFUSED(run({q, k.slice(0, 0, 4), v}), "k_cache", "5 pages of 4");
  EXPECT_REFUSED(run({q, k, v.slice(2, 0, 1)}), "v_cache");
  EXPECT_REFUSED(run({q, random(bf16, k.shape(), 1), v}), "k_cache", "bf16");
  EXPECT_REFUSED(run({q.slice(1, 0, 3), k, v}), "divides");
  EXPECT_REFUSED(run({random(f32, {2, 4, 1025}, 1), k, v}), "1 to 1024");
  EXPECT_REFUSED(run({problem.out, k, v}), "out", "q");
  EXPECT_REFUSED(run({q, k, v}, {.splits = 33}), "splits");
  EXPECT_REFUSED(run({q, k, v}, {.splits = -1}), "splits");
  EXPECT_REFUSED(run({q, k, v}, {.scale = NAN}), "scale");
  EXPECT_REFUSED(paged_mla(ctx(), problem.plan, {q, q, k, v}, {problem.out}), "latent");
  const Tensor dq = poisoned(f32, q.shape());
  EXPECT_REFUSED(problem.backward({problem.out}, {dq}), "lse");
  EXPECT_REFUSED(problem.backward({problem.out, problem.lse}, {dq, k}), "gradients.k_cache");
  EXPECT_REFUSED(problem.backward({}, {}, dq), "gradients.statistics");
  EXPECT_TRUE(is_identical(floats(problem.out), std::vector<float>(64, NAN)));
  EXPECT_TRUE(is_identical(floats(dq), std::vector<float>(64, NAN)));
}

TEST_P(PagedPlans, ACopyMayNotOverwriteASharedPage) {
  const HostBatch batch{4, 4, {0, 1, 0, 2}, 2, {5, 5}, {0}, {4}, {{3, 0, 4}}};
  EXPECT_REFUSED(PagedPlan(ctx(), batch), "copies: to", "shared page 0");
}

// Keys and values are the two halves of one buffer. Pages 0 and 2 start as copies of page 1, to
// which a third sequence appends.
TEST_P(PagedPlans, AppendCopiesThenWritesAndBackwardIsItsTranspose) {
  const HostBatch batch{4,         4,         {0, 1, 2}, 1,
                        {3, 2, 4}, {2, 0, 1}, {3, 2, 1}, {{1, 0, 2}, {1, 2, 3}}};
  const PagedPlan plan(ctx(), batch);
  constexpr std::pair<int, int> kCopiedSlots[] = {{4, 0}, {5, 1}, {4, 8}, {5, 9}, {6, 10}};
  constexpr int kAppendedSlots[] = {11, 2, 5};
  for (const int width : {5, 24}) {
    const auto halves = [&](const TensorView& both) {
      return KeyValue{both.slice(-1, 0, width / 3), both.slice(-1, width / 3, width)};
    };
    const int size = 2 * width;
    const auto slot = [&](std::vector<float>& all, int index) { return &all[index * size]; };
    const Tensor cache = random(f32, {4, 4, 2, width}, 1);
    const Tensor rows = random(bf16, {3, 2, width}, 2);
    std::vector<float> expected = floats(cache);
    std::vector<float> row_values = floats(rows);
    for (const auto& [from, to] : kCopiedSlots) {
      std::copy_n(slot(expected, from), size, slot(expected, to));
    }
    for (int query = 0; query < 3; ++query) {
      std::copy_n(slot(row_values, query), size, slot(expected, kAppendedSlots[query]));
    }
    paged_append(ctx(), plan, halves(rows), halves(cache));
    EXPECT_TRUE(is_identical(floats(cache), expected));

    const Tensor d_cache = random(f32, cache.shape(), 3);
    const Tensor d_rows = poisoned(f32, rows.shape());
    expected = floats(d_cache);
    for (int query = 0; query < 3; ++query) {
      std::copy_n(slot(expected, kAppendedSlots[query]), size, slot(row_values, query));
      std::fill_n(slot(expected, kAppendedSlots[query]), size, 0.0f);
    }
    for (const auto& [from, to] : kCopiedSlots) {
      for (int i = 0; i < size; ++i) {
        slot(expected, from)[i] += std::exchange(slot(expected, to)[i], 0.0f);
      }
    }
    paged_append_backward(ctx(), plan, halves(d_cache), halves(d_rows));
    EXPECT_TRUE(is_identical(floats(d_rows), row_values));
    EXPECT_TRUE(is_identical(floats(d_cache), expected));
  }
}

}  // namespace
}  // namespace amaxis::test
