// A TMA and wgmma pipeline with one known bug at a time, to show that the emulator finds each.
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "amaxis/core/cuda/producer.h"
#include "emulator_fixture.h"

namespace amaxis::emulator {
namespace {

using namespace cuda;

enum class Bug : std::uint8_t {
  none,
  no_wait_for_tile,
  no_wait_for_product,
  early_release,
  too_many_arrivals_expected,
  too_few_bytes_expected,
  too_many_bytes_expected,
  no_fence,
  lone_named_arrival,
};

constexpr int kTiles = 3;
using Tile = SharedTile<__nv_bfloat16, 64, 64>;

struct Shared {
  Tile tile;
  Ring<1> ring;
};

void produce_tiles(Shared& shared, const HeadsMap& map, Bug bug) {
  for (int tile = 0; tile < kTiles; ++tile) {
    shared.ring.fill(tile, [&](int, hw::Barrier& landed) {
      if (lane_index() != 0) return;
      if (bug == Bug::too_few_bytes_expected) hw::expect_bytes(landed, -16);
      if (bug == Bug::too_many_bytes_expected) hw::expect_bytes(landed, 16);
      start_tma(shared.tile, map, {0, 64 * tile, 0}, landed);
    });
  }
}

// The sum of each tile times its own transpose.
float consume_tiles(Shared& shared, Bug bug) {
  GroupSums<64> sums;
  const auto rows = rows_of(shared.tile);
  for (int tile = 0; tile < kTiles; ++tile) {
    if (bug != Bug::no_wait_for_tile) shared.ring.acquire(tile);
    if (bug == Bug::no_fence) {
      hw::wgmma<Tile::Element, 64, false, false>(sums.pairs, descriptor(rows, 0),
                                                 descriptor(rows, 0), true);
    }
    start_product<64>(sums, Into::add, rows, rows);
    if (bug == Bug::early_release) shared.ring.release(tile);
    if (bug != Bug::no_wait_for_product) finish_products<0>(sums);
    if (bug == Bug::no_wait_for_tile) shared.ring.acquire(tile);
    if (bug != Bug::early_release) shared.ring.release(tile);
  }
  if (bug == Bug::lone_named_arrival) hw::arrive_named(1, 2 * kGroupThreads);
  return sums[0];
}

__global__ void square_tiles(HeadsMap map, Bug bug, float* out) {
  auto& shared = aligned_shared_as<Shared>();
  const int producers = bug == Bug::too_many_arrivals_expected ? 2 : 1;
  if (threadIdx.x == 0) shared.ring.initialize(producers, kGroupWarps);
  __syncthreads();
  if (threadIdx.x >= kGroupThreads) return produce_tiles(shared, map, bug);
  out[threadIdx.x] = consume_tiles(shared, bug);
}

class PlantedBugsOnHopper : public EmulatorTest {
 protected:
  cudaError_t run(Bug bug) {
    set_compute_capability(90);
    const std::vector<uint16_t> ones(kTiles * 64 * 64, 0x3F80);
    const Heads tensor{.data = allocate<uint16_t>(ones.size()), .token_stride = 64, .width = 64};
    cudaMemcpy(tensor.data, ones.data(), 2 * ones.size(), cudaMemcpyHostToDevice);
    const Sequences one{.count = 1, .tokens = 64 * kTiles, .longest = 64 * kTiles};
    return hw::launch(square_tiles, 1, kGroupThreads + kWarpSize, sizeof(Shared), nullptr,
                      map_heads(tensor, one, 1, {64}), bug, out_);
  }

  bool is_right(Bug bug) {
    EXPECT_EQ(run(bug), cudaSuccess);
    std::vector<float> values(kGroupThreads);
    cudaMemcpy(values.data(), out_, 4 * values.size(), cudaMemcpyDeviceToHost);
    return std::ranges::count(values, 64.0f * kTiles) == kGroupThreads;
  }

  testing::AssertionResult fails_for(Bug bug, std::string_view reason) {
    EXPECT_EQ(run(bug), cudaErrorLaunchFailure);
    return refused_for(reason);
  }

  float* out_ = allocate<float>(kGroupThreads);
};

TEST_F(PlantedBugsOnHopper, ThePipelineIsRightWithoutABug) {
  for (const Order order : {Order::kForward, Order::kReverse, Order::kShuffled}) {
    set_order(order);
    EXPECT_TRUE(is_right(Bug::none));
  }
}

TEST_F(PlantedBugsOnHopper, WrongCountsAreNamed) {
  EXPECT_TRUE(fails_for(Bug::too_many_arrivals_expected, "deadlock at an mbarrier"));
  EXPECT_TRUE(fails_for(Bug::too_many_bytes_expected, "deadlock at an mbarrier"));
  EXPECT_TRUE(fails_for(Bug::too_few_bytes_expected, "more bytes than it expected"));
  EXPECT_TRUE(fails_for(Bug::lone_named_arrival, "arrivals at a named barrier"));
  EXPECT_TRUE(is_right(Bug::none));
}

TEST_F(PlantedBugsOnHopper, ProductsNeedTheirFenceAndTheirWait) {
  EXPECT_TRUE(fails_for(Bug::no_fence, "no fence"));
  EXPECT_TRUE(fails_for(Bug::no_wait_for_product, "products in flight"));
}

#if defined(__SANITIZE_THREAD__)

TEST_F(PlantedBugsOnHopper, ThreadSanitizerSeesAStageUsedTooEarlyOrTooLate) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(run(Bug::early_release), "data race");
  EXPECT_DEATH(run(Bug::no_wait_for_tile), "data race");
}

#else

TEST_F(PlantedBugsOnHopper, ATileThatWasNotWaitedForIsNan) {
  EXPECT_FALSE(is_right(Bug::no_wait_for_tile));
}

#endif

TEST_F(PlantedBugsOnHopper, TensorMapsRefuseMisalignedTensors) {
  set_compute_capability(90);
  const Sequences one{.count = 1, .tokens = 64, .longest = 64};
  EXPECT_ANY_THROW(map_heads({.data = out_ + 1, .token_stride = 64, .width = 64}, one, 1, {64}));
  EXPECT_TRUE(refused_for("aligned to 16"));
  EXPECT_ANY_THROW(map_heads({.data = out_, .token_stride = 68, .width = 64}, one, 1, {64}));
  EXPECT_TRUE(refused_for("multiple of 16"));
}

}  // namespace
}  // namespace amaxis::emulator
