// The emulator and the kernels could share one misreading of the hardware, so both are compared
// with CuTe.
#include "amaxis/core/cuda/shared_tile.h"
#include "core/cuda_wrappers.h"
#include "cute/layouts.h"

namespace amaxis::cuda {
namespace {

using emulator::Table;

class CuteLayouts : public CudaWrappers {
 protected:
  void SetUp() override {
    auto tables = emulator::cute_tables();
    if (!tables) GTEST_SKIP() << "no CuTe: set AMAXIS_CUTE_INCLUDE_DIR";
    cute_ = std::move(*tables);
  }

  template <class T>
  static void expect_mma_follows(const emulator::MmaTables& tables) {
    const auto layout = [](const Table& table) {
      return [&table](int lane, int element) { return table[lane][element]; };
    };
    const FragmentProduct product(layout(tables.a), layout(tables.b), layout(tables.c));
    EXPECT_EQ(run(multiply_fragments<T>, {}, product.operands, 128), product.sums);
  }

  emulator::CuteTables cute_;
};

std::vector<int> flattened(const Table& table) {
  std::vector<int> values;
  for (const std::vector<int>& row : table) {
    values.insert(values.end(), row.begin(), row.end());
  }
  return values;
}

TEST_F(CuteLayouts, Mma) {
  expect_mma_follows<__half>(cute_.f16);
  expect_mma_follows<__nv_bfloat16>(cute_.bf16);
}

TEST_F(CuteLayouts, LoadMatrices) {
  EXPECT_EQ(run(load_numbered_matrices<false>, {1, kWarpSize, 512}, counting(256), 256),
            flattened(cute_.load_matrices));
  EXPECT_EQ(run(load_numbered_matrices<true>, {1, kWarpSize, 512}, counting(256), 256),
            flattened(cute_.load_matrices_transposed));
}

// The indices of a tile's elements, each reached from the corner of its square of this size.
template <int Columns>
Table tile_indices(unsigned square) {
  Table table(32);
  for (unsigned row = 0; row < 32; ++row) {
    for (unsigned column = 0; column < Columns; ++column) {
      const Corner corner{row / square * square, column / square * square};
      table[row].push_back(static_cast<int>(
          SharedTile<__half, 32, Columns>::index(corner, row % square, column % square)));
    }
  }
  return table;
}

TEST_F(CuteLayouts, SharedTileSwizzle) {
  for (const unsigned square : {8, 16, 64}) {
    EXPECT_EQ(tile_indices<16>(square), cute_.tile_16);
    EXPECT_EQ(tile_indices<32>(square), cute_.tile_32);
    EXPECT_EQ(tile_indices<64>(square), cute_.tile_64);
    EXPECT_EQ(tile_indices<192>(square), cute_.tile_192);
  }
}

}  // namespace
}  // namespace amaxis::cuda
