#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "amaxis/core/copy.h"
#include "support/values.h"

namespace amaxis::test {

/// Each CPU target of this machine, then "cuda".
std::vector<std::string> device_names();

/// One suite for every device. The "cuda" instance skips without a GPU or the emulator.
class DeviceTest : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;

  Context& ctx() { return *ctx_; }
  bool is_emulated() { return ctx().describe().find("CUDA emulator") != std::string::npos; }
  /// Whether this is the instance of AMAXIS_ON_HOPPER_TOO.
  static bool is_hopper();
  /// Another context on the same device and kernels.
  std::unique_ptr<Context> make_context(ContextOptions options = {}) const;

  Tensor tensor(const std::vector<float>& values, DType dtype, const Shape& shape);
  /// Normally distributed, and the same for the same seed.
  Tensor random(DType dtype, const Shape& shape, std::uint32_t seed, float deviation = 1.0f);
  /// Filled with NaN, so that an element that is not written shows.
  Tensor poisoned(DType dtype, const Shape& shape);
  /// Poisoned FP32 tensors for the gradients of these weights. Absent ones stay absent.
  template <std::size_t N>
  std::array<Tensor, N> poisoned_like(const std::array<Tensor, N>& weights) {
    std::array<Tensor, N> gradients;
    for (std::size_t i = 0; i < N; ++i) {
      if (weights[i]) gradients[i] = poisoned(DType::f32, weights[i].shape());
    }
    return gradients;
  }
  std::vector<float> floats(const TensorView& view) { return to_floats(ctx(), view); }

 private:
  std::unique_ptr<Context> ctx_;
};

}  // namespace amaxis::test

/// Runs the TEST_Ps of a DeviceTest subclass as Suite.Test/avx2, Suite.Test/cuda and so on.
#define AMAXIS_ON_EVERY_DEVICE(Suite)                                                    \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(::amaxis::test::device_names()), \
                           [](const auto& instance) { return instance.param; })

/// Runs them once more with CudaKernels::hopper, as Hopper/Suite.Test/cuda.
#define AMAXIS_ON_HOPPER_TOO(Suite)                                  \
  INSTANTIATE_TEST_SUITE_P(Hopper, Suite, ::testing::Values("cuda"), \
                           [](const auto& instance) { return instance.param; })
