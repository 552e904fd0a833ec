// The Hopper attention kernels, at lengths that mix TMA and gathered tiles and wrap their rings.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <thread>

#include "amaxis/attention/cuda/longest_first.h"
#include "attention/dense_call.h"
#include "support/device_test.h"

namespace amaxis::test {
namespace {

using enum DType;
using enum DenseStorage;
using Names = std::vector<std::string>;

const Names kFast = {"attention_hopper", "attention_row_terms", "attention_backward_hopper",
                     "attention_dq_cast"};

class HopperAttention : public DeviceTest {
 protected:
  void expect_right(const DenseSpec& spec, const Names& kernels = kFast) {
    const DenseCall call(spec);
    const DenseResults got = call.run(ctx());
    EXPECT_TRUE(call.matches_reference(got));
    EXPECT_EQ(got.kernels, kernels);
  }
};
AMAXIS_ON_HOPPER_TOO(HopperAttention);

TEST_P(HopperAttention, ManyKeyTiles) {
  expect_right({.dtype = f16, .queries = {64}, .keys = {650}, .storage = batched});
  expect_right({.queries = {65}, .keys = {400}, .width = 128});
  expect_right({.queries = {64}, .keys = {270}, .width = 256, .gradients = ""}, {kFast[0]});
}

TEST_P(HopperAttention, ManyRowTiles) {
  const AttentionOptions causal{.causal = Causal::top_left};
  expect_right({.queries = {260}, .keys = {140}, .options = causal});
  expect_right({.dtype = f16, .queries = {270}, .heads = 1, .width = 128, .options = causal});
}

TEST_P(HopperAttention, TmaFollowsEveryStorage) {
  for (const DenseStorage storage : {packed, heads_first, fused_qkv}) {
    expect_right({.queries = {128, 128},
                  .heads = 2,
                  .kv_heads = 2,
                  .width = storage == packed ? 72 : 24,
                  .storage = storage});
  }
}

TEST_P(HopperAttention, GroupsThatDoNotDivideATileAreGathered) {
  expect_right({.queries = {50, 0, 1},
                .keys = {140, 3, 0},
                .heads = 3,
                .width = 104,
                .value_width = 80,
                .options = {.causal = Causal::bottom_right},
                .gradient_dtype = f32,
                .accumulates = true});
}

TEST_P(HopperAttention, WindowsSkipTilesOnBothSides) {
  expect_right({.queries = {150},
                .keys = {420},
                .heads = 1,
                .width = 8,
                .options = {.causal = Causal::bottom_right, .window = 140}});
  expect_right({.queries = {300},
                .keys = {20},
                .heads = 1,
                .width = 8,
                .options = {.causal = Causal::top_left, .window = 5}});
}

TEST_P(HopperAttention, DeterministicBackwardHasAKernelForEachSide) {
  const Names ordered = {kFast[0], kFast[1], "attention_dk_dv_hopper", "attention_dq_hopper"};
  const AttentionOptions options{.causal = Causal::bottom_right, .deterministic = true};
  expect_right({.dtype = f16, .queries = {70}, .keys = {460}, .options = options}, ordered);
  expect_right({.queries = {70}, .keys = {66}, .width = 128, .options = options}, ordered);
  expect_right({.queries = {9}, .width = 8, .gradients = "v"}, {kFast[0], kFast[1], ordered[2]});
  expect_right({.queries = {9}, .width = 8, .gradients = "q"}, {kFast[0], kFast[1], ordered[3]});
}

TEST_P(HopperAttention, OtherCallsRunOnTheOtherFamily) {
  expect_right({.dtype = f16, .queries = {9}, .width = 200},
               {kFast[0], kFast[1], "attention_backward_mma", kFast[3]});
  expect_right({.queries = {9}, .width = 192, .value_width = 128, .gradients = ""},
               {"attention_mma"});
  expect_right({.queries = {1}, .keys = {40}, .gradients = ""}, {"attention_decode_mma"});
}

// A box that starts in the first sequence would reach into the second.
TEST_P(HopperAttention, NanInTheNextSequenceChangesNoBit) {
  constexpr std::int64_t kClean = 140 * 8;
  DenseCall call({.queries = {140, 130}, .heads = 1, .width = 8});
  const DenseResults expected = call.run(ctx());
  for (std::vector<float>* input : {&call.q, &call.k, &call.v, &call.dout}) {
    std::fill(input->begin() + kClean, input->end(), NAN);
  }
  const DenseResults got = call.run(ctx());
  // dq has two addends, whose order cannot matter.
  for (const auto result :
       {&DenseResults::out, &DenseResults::dq, &DenseResults::dk, &DenseResults::dv}) {
    EXPECT_TRUE(is_close(std::span(got.*result).first(kClean),
                         std::span(expected.*result).first(kClean), 0.0));
  }
}

// Making a tensor map needs a CUDA context, which a new thread does not have.
TEST_P(HopperAttention, CanBeAThreadsFirstCall) {
  const Tensor x = random(bf16, {1, 20, 1, 8}, 1);
  const Tensor here = poisoned(bf16, x.shape());
  const Tensor there = poisoned(bf16, x.shape());
  attention(ctx(), {x, x, x}, {here});
  std::thread([&] { EXPECT_NO_THROW(attention(ctx(), {x, x, x}, {there})); }).join();
  EXPECT_EQ(floats(there), floats(here));
}

TEST(LongestFirst, TakesEachShareOnceAndASectionsLongTilesFirst) {
  flash::Layout layout;
  layout.queries = {.count = 5, .tokens = 5 * 300, .longest = 300};
  layout.kv_heads = 2;
  const std::int64_t shares = flash::row_shares(layout, 128);
  const cuda::LongestFirst order(layout, layout.queries, shares, 7 << 20);  // sections of 4

  std::vector<unsigned> taken;
  std::vector<int> first_rows;
  for (unsigned block = 0; block < shares; ++block) {
    taken.push_back(order.share(block));
    first_rows.push_back(flash::row_share(layout, taken.back(), 128).span.begin);
  }
  std::vector<unsigned> all(30);
  std::iota(all.begin(), all.end(), 0);
  EXPECT_TRUE(std::ranges::is_permutation(taken, all));
  EXPECT_EQ(
      std::vector(first_rows.begin() + 12, first_rows.end()),
      (std::vector{256, 256, 256, 256, 128, 128, 128, 128, 0, 0, 0, 0, 256, 256, 128, 128, 0, 0}));
}

TEST(LongestFirst, OrdersPackedSequencesOfOneLength) {
  const std::int64_t offsets[] = {0, 256, 512};
  flash::Layout layout;
  layout.queries = {.offsets = offsets, .count = 2, .tokens = 512, .longest = 256};
  const std::int64_t shares = flash::row_shares(layout, 128);
  const cuda::LongestFirst order(layout, layout.queries, shares, 1);
  std::vector<int> ends(shares);
  for (unsigned block = 0; block < shares; ++block) {
    ends[block] = flash::row_share(layout, order.share(block), 128).span.end;
  }
  EXPECT_EQ(ends, (std::vector{256, 256, 128, 128, 0, 0}));  // each has a spare tile
}

}  // namespace
}  // namespace amaxis::test
