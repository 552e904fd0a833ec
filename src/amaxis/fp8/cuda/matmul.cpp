// Products on cuBLASLt. First the operands are put in a form that it accepts, copying only those
// that are not. Then it writes c directly if it can also apply the scales and the bias; otherwise
// it writes FP32 sums, and a kernel of ours finishes them.
#include <cstdint>

#include "amaxis/core/cuda/blas.h"
#include "amaxis/core/cuda/device.h"
#include "amaxis/core/internal/cast_job.h"
#include "amaxis/core/internal/fail.h"
#include "amaxis/core/tensor.h"
#include "amaxis/fp8/cuda/matmul_steps.h"
#include "amaxis/fp8/internal/backend.h"

namespace amaxis::cuda {
namespace {

// In bytes: of every pointer, row and row stride in an FP8 product, and of any fast product's rows.
constexpr std::int64_t kAlignment = 16;

bool is_aligned(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % kAlignment == 0;
}

bool has_aligned_rows(const Matrix& matrix) {
  const std::int64_t size = size_of(matrix.dtype);
  return is_aligned(matrix.data) && matrix.columns * size % kAlignment == 0 &&
         matrix.row_stride * size % kAlignment == 0;
}

// A matrix from the pool whose rows start aligned.
struct Scratch {
  Matrix allocate(Context& ctx, DType dtype, std::int64_t rows, std::int64_t columns) {
    const std::int64_t stride = round_up(columns, kAlignment / size_of(dtype));
    memory = Tensor(ctx, dtype, {rows, stride});
    return {memory.data(), dtype, rows, columns, stride};
  }

  float* allocate_floats(Context& ctx, std::int64_t count) {
    return allocate(ctx, DType::f32, 1, count).row<float>(0);
  }

  Tensor memory;
};

class Product {
 public:
  Product(Context& ctx, const MatmulJob& job) : ctx_(ctx), job_(job) {
    // b's outer axis is the length of c's rows, so padding it lets the FP32 sums be aligned.
    a_ = prepare(job.a, job.c.rows, a_copy_);
    b_ = prepare(job.b, round_up(job.c.columns, kAlignment), b_copy_);
  }

  // False, with c untouched, if the library cannot do it all.
  bool try_direct() {
    if (!can_be_direct()) return false;
    Gemm gemm = bare_gemm(job_.c);
    gemm.accumulate = job_.accumulate;
    if (job_.native) {
      gemm.b.stored.rows = job_.c.columns;
      gemm.vector_scales = has_scale_vector();
      gemm.a.scale = native_scales(job_.a, job_.c.rows, a_scales_);
      gemm.b.scale = native_scales(job_.b, job_.c.columns, b_scales_);
    } else if (job_.a.scale != nullptr) {
      float* alpha = a_scales_.allocate_floats(ctx_, 1);
      float* beta = b_scales_.allocate_floats(ctx_, 1);
      write_factors(ctx_, job_, alpha, beta);
      gemm.alpha = alpha;
      gemm.beta = beta;
    }
    if (has_bias()) gemm.bias = epilogue_bias();
    return blas_of(ctx_).try_gemm(ctx_, gemm);
  }

  void run_staged() {
    Scratch memory;
    const std::int64_t columns = job_.native ? b_.stored.rows : job_.c.columns;
    Matrix sums = memory.allocate(ctx_, DType::f32, job_.c.rows, columns);
    if (!blas_of(ctx_).try_gemm(ctx_, bare_gemm(sums))) {
      fail("matmul: cuBLASLt has no algorithm for {} x {} with m = {}, n = {}, k = {}",
           to_string(a_.stored.dtype), to_string(b_.stored.dtype), job_.c.rows, job_.c.columns,
           job_.k);
    }
    sums.columns = job_.c.columns;
    finish_product(ctx_, job_, sums);
  }

 private:
  bool has_bias() const { return job_.bias.data != nullptr; }
  bool has_scale_vector() const { return job_.a.scale_per_outer || job_.b.scale_per_outer; }

  GemmOperand prepare(const MatmulOperand& operand, std::int64_t native_outer, Scratch& copy) {
    const Matrix& stored = operand.stored;
    if (job_.native) {
      if (operand.k_major && stored.rows == native_outer && has_aligned_rows(stored)) {
        return {.stored = stored};
      }
      const Matrix packed =
          copy.allocate(ctx_, stored.dtype, native_outer, round_up(job_.k, kAlignment));
      pack_codes(ctx_, operand, packed);
      return {.stored = packed};
    }
    if (!is_fp8(stored.dtype)) return {.stored = stored, .k_major = operand.k_major};
    // A 16-bit output must have the operands' type.
    const DType carrier = job_.c.dtype == DType::f16 ? DType::f16 : DType::bf16;
    const Matrix wide = copy.allocate(ctx_, carrier, stored.rows, stored.columns);
    widen_codes(ctx_, stored, wide);
    return {.stored = wide, .k_major = operand.k_major};
  }

  Gemm bare_gemm(const Matrix& c) const {
    return {.a = a_, .b = b_, .c = c, .fast_accumulate = job_.native && job_.fast_accumulate};
  }

  bool can_be_direct() const {
    if (!job_.native) return !has_scale_vector();
    if (has_scale_vector() && !has_vector_scales(ctx_)) return false;
    // The library takes a BF16 bias there, and an FP32 result would show its rounding.
    if (has_bias() && job_.c.dtype == DType::f32 && job_.bias.dtype != DType::bf16) return false;
    return has_aligned_rows(job_.c);
  }

  // Either both operands have a vector or neither does.
  const float* native_scales(const MatmulOperand& operand, std::int64_t outer, Scratch& copy) {
    if (operand.scale_per_outer == has_scale_vector() && is_aligned(operand.scale)) {
      return operand.scale;
    }
    const std::int64_t count = has_scale_vector() ? outer : 1;
    float* scales = copy.allocate_floats(ctx_, count);
    copy_scales(ctx_, operand, scales, count);
    return scales;
  }

  const void* epilogue_bias() {
    const DType dtype = job_.native && job_.c.dtype == DType::f32 ? DType::bf16 : job_.c.dtype;
    if (job_.bias.dtype == dtype && is_aligned(job_.bias.data)) return job_.bias.data;
    const Matrix converted = bias_copy_.allocate(ctx_, dtype, 1, job_.c.columns);
    cast(ctx_, {.from = job_.bias, .to = converted});
    return converted.data;
  }

  Context& ctx_;
  const MatmulJob& job_;
  GemmOperand a_;
  GemmOperand b_;
  Scratch a_copy_, b_copy_, a_scales_, b_scales_, bias_copy_;
};

}  // namespace

void matmul(Context& ctx, const MatmulJob& job) {
  if (job.k == 0) {
    if (!job.accumulate || job.bias.data != nullptr) finish_product(ctx, job, {});
    return;
  }
  Product product(ctx, job);
  if (!product.try_direct()) product.run_staged();
}

bool has_fp8_tensor_cores(const Context& ctx) {
  return compute_capability(ctx) >= 89;
}

}  // namespace amaxis::cuda
