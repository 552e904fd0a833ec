// The fixture that runs one tiny kernel, and kernels that show the tensor-core wrappers' registers.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <numeric>
#include <vector>

#include "amaxis/core/cuda/hw/launch.h"
#include "amaxis/core/cuda/hw/mma.h"
#include "amaxis/core/cuda/reduce.h"
#include "amaxis/core/cuda/vector.h"

namespace amaxis::cuda {

class CudaWrappers : public testing::Test {
 protected:
  void SetUp() override {
    int devices = 0;
    if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) GTEST_SKIP() << "no GPU";
  }

 public:
  struct Geometry {
    dim3 grid = 1;
    dim3 block = kWarpSize;
    size_t shared_bytes = 0;
  };

  template <class In, class Out>
  static std::vector<Out> run(void (*kernel)(const In*, Out*), const Geometry& geometry,
                              const std::vector<In>& input, size_t outputs) {
    std::vector<Out> output(outputs);
    In* in = nullptr;
    Out* out = nullptr;
    const size_t in_bytes = input.size() * sizeof(In);
    const size_t out_bytes = outputs * sizeof(Out);
    EXPECT_EQ(cudaMalloc(&in, in_bytes), cudaSuccess);
    EXPECT_EQ(cudaMalloc(&out, out_bytes), cudaSuccess);
    EXPECT_EQ(cudaMemcpy(in, input.data(), in_bytes, cudaMemcpyHostToDevice), cudaSuccess);
    EXPECT_EQ(cudaMemsetAsync(out, 0, out_bytes), cudaSuccess);
    EXPECT_EQ(hw::launch(kernel, geometry.grid, geometry.block, geometry.shared_bytes, nullptr,
                         static_cast<const In*>(in), out),
              cudaSuccess);
    EXPECT_EQ(cudaMemcpy(output.data(), out, out_bytes, cudaMemcpyDeviceToHost), cudaSuccess);
    cudaFree(in);
    cudaFree(out);
    return output;
  }

  static std::vector<int> counting(int count) {
    std::vector<int> values(count);
    std::iota(values.begin(), values.end(), 0);
    return values;
  }
};

// Lane `l` passes a row whose elements are 8 l to 8 l + 7, and writes the 8 that it receives. The
// rows lie in reverse, so that each lane's own address counts. Takes 512 bytes of shared memory.
template <bool Transposed>
__global__ void load_numbered_matrices(const int* in, int* out) {
  uint16_t* row = static_cast<uint16_t*>(hw::dynamic_shared()) + 8 * (kWarpSize - 1 - threadIdx.x);
  for (unsigned i = 0; i < 8; ++i) {
    row[i] = static_cast<uint16_t>(in[8 * threadIdx.x + i]);
  }
  __syncthreads();
  uint32_t words[4];
  if constexpr (Transposed) {
    hw::load_matrices_transposed(words, row);
  } else {
    hw::load_matrices(words, row);
  }
  for (unsigned i = 0; i < 8; ++i) {
    out[8 * threadIdx.x + i] = static_cast<int>(words[i / 2] >> (i % 2 * 16) & 0xFFFF);
  }
}

// Each lane reads its 8 elements of a, 4 of b and 4 of c, and writes its 4 sums.
template <class T>
__global__ void multiply_fragments(const float* in, float* out) {
  const float* own = in + 16 * threadIdx.x;
  const auto word = [&](int i) {
    const float pair[2] = {own[2 * i], own[2 * i + 1]};
    return pack_word<T>(pair);
  };
  const uint32_t a[4] = {word(0), word(1), word(2), word(3)};
  float sums[2][2] = {{own[12], own[13]}, {own[14], own[15]}};
  hw::mma<T>(sums[0], sums[1], a, word(4), word(5));
  for (unsigned i = 0; i < 4; ++i) {
    out[4 * threadIdx.x + i] = sums[i / 2][i % 2];
  }
}

// c[16, 8] + a[16, 16] b[8, 16]ᵀ on small integers, as `multiply_fragments` takes and gives it.
// Each layout maps (lane, element) to row + column * rows.
struct FragmentProduct {
  template <class A, class B, class C>
  FragmentProduct(const A& a_layout, const B& b_layout, const C& c_layout) {
    const auto value = [](int index) { return static_cast<float>(index * index % 61 - 30); };
    const auto a = [&](int index) { return value(index); };
    const auto b = [&](int index) { return value(index + 300); };
    const auto c = [&](int index) { return value(index + 500); };
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int i = 0; i < 8; ++i)
        operands.push_back(a(a_layout(lane, i)));
      for (int i = 0; i < 4; ++i)
        operands.push_back(b(b_layout(lane, i)));
      for (int i = 0; i < 4; ++i) {
        const int index = c_layout(lane, i);
        operands.push_back(c(index));
        sums.push_back(c(index));
        for (int depth = 0; depth < 16; ++depth) {
          sums.back() += a(index % 16 + 16 * depth) * b(index / 16 + 8 * depth);
        }
      }
    }
  }

  std::vector<float> operands;
  std::vector<float> sums;
};

}  // namespace amaxis::cuda
