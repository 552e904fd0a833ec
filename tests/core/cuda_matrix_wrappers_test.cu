// The wrappers that the tensor-core kernels are built from. Layouts are those of the PTX manual.
#include <cmath>

#include "amaxis/core/cuda/hw/async_copy.h"
#include "amaxis/core/cuda/hw/memory.h"
#include "cuda_wrappers.h"

namespace amaxis::cuda {
namespace {

TEST_F(CudaWrappers, LoadMatrices) {
  std::vector<int> plain;
  std::vector<int> transposed;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const int row = lane / 4;
      const int column = lane % 4 * 2 + i % 2;
      plain.push_back(i / 2 * 64 + row * 8 + column);
      transposed.push_back(i / 2 * 64 + column * 8 + row);
    }
  }
  EXPECT_EQ(run(load_numbered_matrices<false>, {1, kWarpSize, 512}, counting(256), 256), plain);
  EXPECT_EQ(run(load_numbered_matrices<true>, {1, kWarpSize, 512}, counting(256), 256), transposed);
}

TEST_F(CudaWrappers, Mma) {
  const auto column = [](int lane, int i) { return lane % 4 * 2 + i % 2; };
  const auto a_or_c = [&](int lane, int i) {
    return lane / 4 + i / 2 % 2 * 8 + 16 * (column(lane, i) + i / 4 * 8);
  };
  const auto b = [&](int lane, int i) { return lane / 4 + 8 * (column(lane, i) + i / 2 * 8); };
  const FragmentProduct product(a_or_c, b, a_or_c);
  EXPECT_EQ(run(multiply_fragments<__half>, {}, product.operands, 128), product.sums);
  EXPECT_EQ(run(multiply_fragments<__nv_bfloat16>, {}, product.operands, 128), product.sums);
}

// Two groups of 128 values, each used after its own wait and by another thread. Every third thread
// asks for zeros.
__global__ void copy_in_two_groups(const int* in, int* out) {
  auto* shared = static_cast<int*>(hw::dynamic_shared());
  for (unsigned first = 4 * threadIdx.x; first < 256; first += 128) {
    hw::copy_async(shared + first, in + first, threadIdx.x % 3 != 0);
    hw::commit_copies();
  }
  hw::wait_for_copies<1>();
  __syncthreads();
  for (unsigned i = threadIdx.x; i < 128; i += kWarpSize)
    out[i] = shared[i];
  hw::wait_for_copies<0>();
  __syncthreads();
  for (unsigned i = 128 + threadIdx.x; i < 256; i += kWarpSize)
    out[i] = shared[i];
}

TEST_F(CudaWrappers, CopyAsync) {
  std::vector<int> expected = counting(256);
  for (int& value : expected) {
    if (value % 128 / 4 % 3 == 0) value = 0;
  }
  EXPECT_EQ(run(copy_in_two_groups, {1, kWarpSize, 1024}, counting(256), 256), expected);
}

__global__ void powers_of_two(const float* in, float* out) {
  out[threadIdx.x] = hw::exp2(in[threadIdx.x]);
}

TEST_F(CudaWrappers, Exp2) {
  const std::vector<float> in = {0, -INFINITY, INFINITY, -130, 128, NAN, 0.5f, -20.3f, 100.7f};
  const std::vector<float> out = run(powers_of_two, {1, 9}, in, 9);
  EXPECT_EQ(std::vector(out.begin(), out.begin() + 5),
            (std::vector<float>{1, 0, INFINITY, 0, INFINITY}));
  EXPECT_TRUE(std::isnan(out[5]));
  for (int i = 6; i < 9; ++i) {
    EXPECT_FLOAT_EQ(out[i], std::exp2(in[i]));
  }
}

__global__ void add_pairs(const float* in, float* out) {
  hw::atomic_add_pair(out + threadIdx.x % 2 * 2, in[0], in[1]);
}

TEST_F(CudaWrappers, AtomicAddPair) {
  EXPECT_EQ(run(add_pairs, {3, 65}, std::vector<float>{1, -0.5f}, 4),
            (std::vector<float>{99, -49.5f, 96, -48}));
}

__global__ void copy_by_fresh_index(const int* in, int* out) {
  out[threadIdx.x] = in[hw::fresh_thread_index()];
}

TEST_F(CudaWrappers, FreshThreadIndex) {
  EXPECT_EQ(run(copy_by_fresh_index, {1, 96}, counting(96), 96), counting(96));
}

}  // namespace
}  // namespace amaxis::cuda
