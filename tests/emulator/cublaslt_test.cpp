// cuBLASLt's stand-in computes column-major products and refuses what the real library refuses.
#include <cublasLt.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "emulator_fixture.h"

namespace amaxis::emulator {
namespace {

// A valid FP8 product; each test spoils one thing.
struct Call {
  int64_t m = 16;
  int64_t n = 3;
  int64_t k = 16;
  cudaDataType a_type = CUDA_R_8F_E4M3;
  cudaDataType b_type = CUDA_R_8F_E4M3;
  cudaDataType d_type = CUDA_R_32F;
  cublasOperation_t transpose_a = CUBLAS_OP_T;
  const void* a = nullptr;
  const void* b = nullptr;
  const void* a_scale = nullptr;
  int32_t a_scale_mode = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
  int32_t b_scale_mode = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
  int32_t bias_type = -1;
};

class EmulatedCublasLt : public EmulatorTest {
 protected:
  EmulatedCublasLt() {
    set_compute_capability(90);
    cublasLtCreate(&handle_);
  }
  ~EmulatedCublasLt() override { cublasLtDestroy(handle_); }

  cublasStatus_t run(const Call& call) {
    cublasLtMatmulDescOpaque_t op;
    cublasLtMatmulDescInit(&op, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
      // NOLINTNEXTLINE(bugprone-sizeof-expression): some attributes are pointers
      cublasLtMatmulDescSetAttribute(&op, attribute, reinterpret_cast<char*>(&value),
                                     sizeof(value));
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, call.transpose_a);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, call.a_scale);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, call.a_scale);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, call.a_scale_mode);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, call.b_scale_mode);
    if (call.bias_type != -1) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, memory_);
      set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, call.bias_type);
    }
    const bool plain = call.transpose_a == CUBLAS_OP_N;
    const int64_t a_rows = plain ? call.m : call.k;
    cublasLtMatrixLayoutOpaque_t a, b, d;
    cublasLtMatrixLayoutInit(&a, call.a_type, a_rows, plain ? call.k : call.m, a_rows);
    cublasLtMatrixLayoutInit(&b, call.b_type, call.k, call.n, call.k);
    cublasLtMatrixLayoutInit(&d, call.d_type, call.m, call.n, call.m);
    const float alpha = 1;
    const float beta = 0;
    return cublasLtMatmul(handle_, &op, &alpha, call.a != nullptr ? call.a : memory_, &a,
                          call.b != nullptr ? call.b : memory_, &b, &beta, out_, &d, out_, &d,
                          nullptr, nullptr, 0, nullptr);
  }

  const float* upload(const std::vector<float>& values) {
    auto* device = allocate<float>(values.size());
    cudaMemcpy(device, values.data(), values.size() * sizeof(float), cudaMemcpyHostToDevice);
    return device;
  }

  cublasLtHandle_t handle_ = nullptr;
  char* memory_ = allocate<char>(1024);
  float* out_ = allocate<float>(64);
};

TEST_F(EmulatedCublasLt, ComputesColumnMajor) {
  // [1 3; 2 4] [5 7; 6 8] = [23 31; 34 46]
  ASSERT_EQ(run({.m = 2,
                 .n = 2,
                 .k = 2,
                 .a_type = CUDA_R_32F,
                 .b_type = CUDA_R_32F,
                 .transpose_a = CUBLAS_OP_N,
                 .a = upload({1, 2, 3, 4}),
                 .b = upload({5, 6, 7, 8})}),
            CUBLAS_STATUS_SUCCESS);
  std::vector<float> result(4);
  cudaMemcpy(result.data(), out_, 16, cudaMemcpyDeviceToHost);
  EXPECT_EQ(result, (std::vector<float>{23, 34, 31, 46}));
}

TEST_F(EmulatedCublasLt, RefusesFp8TypesAndLayouts) {
  constexpr auto kRefused = CUBLAS_STATUS_NOT_SUPPORTED;
  EXPECT_EQ(run({}), CUBLAS_STATUS_SUCCESS);
  EXPECT_EQ(run({.a_type = CUDA_R_8F_E5M2}), CUBLAS_STATUS_SUCCESS);
  EXPECT_EQ(run({.a_type = CUDA_R_8F_E5M2, .b_type = CUDA_R_8F_E5M2}), kRefused);
  EXPECT_EQ(run({.b_type = CUDA_R_16BF}), kRefused);
  EXPECT_EQ(run({.transpose_a = CUBLAS_OP_N}), kRefused);
  EXPECT_EQ(run({.k = 24}), kRefused);
  EXPECT_EQ(run({.m = 4, .d_type = CUDA_R_16BF}), kRefused);
  EXPECT_EQ(run({.bias_type = CUDA_R_32F}), kRefused);
  EXPECT_EQ(run({.bias_type = CUDA_R_16BF}), CUBLAS_STATUS_SUCCESS);
  set_compute_capability(80);
  EXPECT_EQ(run({}), kRefused);
}

TEST_F(EmulatedCublasLt, RefusesScalesWhereTheyDoNotApply) {
  constexpr int32_t kVector = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
  const Call vectors = {.a_scale = memory_, .a_scale_mode = kVector, .b_scale_mode = kVector};
  EXPECT_EQ(run(vectors), CUBLAS_STATUS_SUCCESS);
  EXPECT_EQ(run({.a_scale = memory_, .a_scale_mode = kVector}), CUBLAS_STATUS_NOT_SUPPORTED);
  EXPECT_EQ(run({.a_type = CUDA_R_16BF, .b_type = CUDA_R_16BF, .a_scale = memory_}),
            CUBLAS_STATUS_INVALID_VALUE);
  set_compute_capability(89);
  EXPECT_EQ(run(vectors), CUBLAS_STATUS_NOT_SUPPORTED);
}

TEST_F(EmulatedCublasLt, RefusesBadPointersAndEmptyMatrices) {
  alignas(256) const char host[1024] = {};
  for (const Call& call : {Call{.a = host}, Call{.a = memory_ + 16}, Call{.a_scale = host},
                           Call{.n = 5}, Call{.k = 0}}) {
    EXPECT_EQ(run(call), CUBLAS_STATUS_INVALID_VALUE);
  }
}

}  // namespace
}  // namespace amaxis::emulator
