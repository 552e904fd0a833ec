#include "amaxis/layers/internal/operand.h"

#include <utility>

#include "amaxis/core/internal/cast_job.h"
#include "amaxis/core/internal/dispatch.h"
#include "amaxis/fp8/internal/launch.h"

namespace amaxis {

CastBuffers::CastBuffers(Context& ctx, DType dtype, const Matrix& source, Layouts layouts) {
  if (layouts.as_is) values = Tensor(ctx, dtype, {source.rows, source.columns});
  if (layouts.transposed) transposed = Tensor(ctx, dtype, {source.columns, source.rows});
  if (is_fp8(dtype)) scale = Tensor(ctx, DType::f32, {1});
}

void CastBuffers::quantize(Context& ctx, QuantizeJob job) const {
  job.codes = matrix_of(values);
  job.transposed = matrix_of(transposed);
  job.used_scale = scale.data<float>();
  launch(ctx, job);
}

Operand::Operand(const TensorView& values, const TensorView& transposed, const TensorView& scale)
    : values_(matrix_of(values)), transposed_(matrix_of(transposed)), scale_(scale.data<float>()) {}

Matrix matrix_of(const TensorView& tensor) {
  if (!tensor) return {};
  return {tensor.data(), tensor.dtype(), tensor.size(0), tensor.size(1), tensor.size(1)};
}

void convert(Context& ctx, const Matrix& from, const Matrix& to, bool accumulate) {
  if (from.elements() > 0) AMAXIS_DISPATCH(ctx, cast, CastJob{from, to, accumulate});
}

void multiply(Context& ctx, MatmulJob job) {
  const DType operands = job.a.stored.dtype;
  if (is_fp8(operands) || job.c.dtype == operands || job.c.dtype == DType::f32) {
    return launch(ctx, job);
  }
  const Tensor sums(ctx, DType::f32, {job.c.rows, job.c.columns});
  const Matrix result = std::exchange(job.c, matrix_of(sums));
  const bool accumulate = std::exchange(job.accumulate, false);
  launch(ctx, job);
  convert(ctx, job.c, result, accumulate);
}

}  // namespace amaxis
