#include "amaxis/layers/internal/linear_products.h"

#include "amaxis/core/internal/dispatch.h"
#include "amaxis/fp8/internal/launch.h"
#include "amaxis/fp8/internal/quantized_parts.h"
#include "amaxis/ops/internal/row_sums.h"
#include "amaxis/ops/internal/sum_parts_job.h"

namespace amaxis {
namespace {

// Points the job at the tensor that this returns.
QuantizedTensor new_output(Context& ctx, QuantizeJob& job, CodeLayouts layouts) {
  QuantizedTensor out(ctx, job.format, {job.x.rows, job.x.columns}, job.scales.format, layouts);
  write_to(out, job);
  return out;
}

}  // namespace

LinearProducts::LinearProducts(Context& ctx, const Check& check, const LayerRecipe& recipe,
                               const Masters& masters, const Options& /*options*/)
    : state(ctx, recipe) {
  bool transposed_dx = false;
  if (uses_fp8()) {
    const auto& [input, weight_dtype, grad] = recipe.formats;
    const ScaleFormat format = scale_format(recipe, Role::input);
    native_y_ = choose_native(check, recipe.strategy, {input, weight_dtype}, format);
    native_dx_ = choose_native(check, recipe.strategy, {grad, weight_dtype}, format);
    native_dw_ = choose_native(check, recipe.strategy, {grad, input}, format);
    // FP8 tensor cores need the summed axis contiguous, and finer scales follow that axis.
    transposed_dx = native_dx_ || !format.is_per_tensor();
    transposed_dw_ = native_dw_ || !format.is_per_tensor();
  }
  weight_cache = MatrixCache(ctx, masters.weight_rows, recipe, transposed_dx);
}

// Health figures need the values themselves in memory.
bool LinearProducts::cast_computes(const Source& source, bool training) const {
  const bool measured = training && observes && health.is_started();
  return uses_fp8() && !measured && source.matrix().elements() > 0;
}

QuantizedTensor LinearProducts::cast_input(Context& ctx, const Source& x, bool training) const {
  QuantizeJob job = role_job(ctx, x.matrix(), state, Role::input);
  if (training && observes) {
    job.observation = pending_of(state, Role::input);
    job.carried = weight_cache.observation();
    job.carried_into = pending_of(state, Role::weight);
  }
  QuantizedTensor cast = new_output(ctx, job, {.transposed = training && transposed_dw_});
  x.quantize(ctx, job);
  return cast;
}

OperandCopy LinearProducts::forward(Context& ctx, Source source, const Matrix& bias,
                                    const Destination& y, bool training) {
  Tensor computed = cast_computes(source, training) ? Tensor() : source.compute(ctx);
  const Matrix x = source.matrix();
  const Operand weight = weight_cache.get(ctx, state, x.dtype);
  OperandCopy cast;
  if (uses_fp8()) {
    cast.quantized = cast_input(ctx, source, training);
  } else if (computed) {
    cast.plain = std::move(computed);
  } else if (training) {
    // A copy, so that the caller may reuse x at once whatever the recipe.
    cast = OperandCopy::converted(ctx, x, x.dtype);
  }
  const Operand input = uses_fp8() ? Operand(cast) : Operand(x);
  multiply(ctx, {.a = input.summing_columns,
                 .b = weight.summing_columns,
                 .k = x.columns,
                 .c = y.matrix,
                 .accumulate = y.accumulate,
                 .bias = bias,
                 .native = native_y_,
                 .fast_accumulate = state.recipe().fast_accumulate});
  if (training && observes) {
    health.measure(ctx, Role::input, input.loss_of(x));
    const Matrix& master = weight_cache.master();  // gathered codes were measured as they were cast
    if (!is_fp8(master.dtype)) health.measure(ctx, Role::weight, weight.loss_of(master));
  }
  if (training && transposed_dw_) cast.quantized.keep_only_transposed();
  return cast;
}

// Also writes the bias gradient, from the same read.
QuantizedTensor LinearProducts::cast_gradient(Context& ctx, const Source& dy,
                                              const LinearGradients& gradients) const {
  const auto& [dx, dw, db] = gradients;
  QuantizeJob job = role_job(ctx, dy.matrix(), state, Role::grad);
  if (observes) job.observation = pending_of(state, Role::grad);
  QuantizedTensor cast =
      new_output(ctx, job, {.as_is = dx || !transposed_dw_, .transposed = dw && transposed_dw_});
  Tensor sums;
  if (db && job.x.elements() > 0) {
    sums = Tensor(ctx, DType::f32, {ceil_div(job.x.rows, kSummedRows), job.x.columns});
    job.column_sums = matrix_of(sums);
  }
  dy.quantize(ctx, job);
  if (db && sums) AMAXIS_DISPATCH(ctx, sum_parts, SumPartsJob{job.column_sums, *db});
  if (db && !sums) sum_rows(ctx, job.x, *db);
  return cast;
}

void LinearProducts::backward(Context& ctx, const Operand& x, DType activations, Source source,
                              const LinearGradients& gradients) {
  const auto& [dx, dw, db] = gradients;
  if (!dx && !dw && !db) return;
  const bool stays_lazy = !db && cast_computes(source, /*training=*/true);
  const Tensor computed = stays_lazy ? Tensor() : source.compute(ctx);
  const Matrix dy = source.matrix();
  const bool multiplies = dx || dw;
  if (db && !(multiplies && uses_fp8())) sum_rows(ctx, dy, *db);
  if (!multiplies) return;

  OperandCopy cast;
  if (uses_fp8()) {
    cast.quantized = cast_gradient(ctx, source, gradients);
  } else if (dy.dtype != activations) {
    cast = OperandCopy::converted(ctx, dy, activations);
  }
  const Operand grad = cast.quantized || cast.plain ? Operand(cast) : Operand(dy);
  if (observes) health.measure(ctx, Role::grad, grad.loss_of(dy));

  if (dx) {
    multiply(ctx, {.a = grad.summing_columns,
                   .b = weight_cache.get(ctx, state, activations).summing_rows,
                   .k = dy.columns,
                   .c = dx->matrix,
                   .accumulate = dx->accumulate,
                   .native = native_dx_});
  }
  if (dw) {
    multiply(ctx, {.a = grad.summing_rows,
                   .b = x.summing_rows,
                   .k = dy.rows,
                   .c = dw->matrix,
                   .accumulate = dw->accumulate,
                   .native = native_dw_});
  }
}

}  // namespace amaxis
