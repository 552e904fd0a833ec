#include "amaxis/layers/internal/linear_products.h"

#include "amaxis/fp8/internal/launch.h"

namespace amaxis {

LinearProducts::LinearProducts(Context& ctx, const Check& check, const LayerRecipe& recipe,
                               const Matrix& weight)
    : state(ctx, recipe) {
  if (uses_fp8()) {
    const Formats& formats = recipe.formats;
    native_y_ = choose_native(ctx, check, recipe.strategy, formats.input, formats.weight);
    native_dx_ = choose_native(ctx, check, recipe.strategy, formats.grad, formats.weight);
    native_dw_ = choose_native(ctx, check, recipe.strategy, formats.grad, formats.input);
    const bool cast_twice = scale_per(recipe, Role::input) != ScalePer::tensor;
    transposed_dx_ = native_dx_ || cast_twice;
    transposed_dw_ = native_dw_ || cast_twice;
  }
  weight_cache = WeightCache(ctx, weight, recipe, transposed_dx_);
}

CastBuffers LinearProducts::cast_input(Context& ctx, const Matrix& x, bool training) const {
  if (!uses_fp8()) {
    if (!training) return {};
    // A copy, so that the caller may reuse x at once whatever the recipe.
    CastBuffers kept(ctx, x.dtype, x, {.as_is = true});
    convert(ctx, x, matrix_of(kept.values));
    return kept;
  }
  QuantizeJob job = role_job(x, state, Role::input);
  if (training && observes) {
    job.observation = pending_of(state, Role::input);
    job.carried = weight_cache.observation();
    job.carried_into = pending_of(state, Role::weight);
  }
  CastBuffers cast(ctx, job.format, x, {.as_is = true, .transposed = training && transposed_dw_},
                   job.scales.per);
  cast.quantize(ctx, job);
  return cast;
}

CastBuffers LinearProducts::forward(Context& ctx, const Matrix& x, const Matrix& bias,
                                    const Destination& y, bool training) {
  const Operand weight = weight_cache.get(ctx, state, x.dtype);
  CastBuffers cast = cast_input(ctx, x, training);
  const Operand input = uses_fp8() ? Operand(cast) : Operand(x);
  multiply(ctx, {.a = input.summing_columns(),
                 .b = weight.summing_columns(),
                 .k = x.columns,
                 .c = y.matrix,
                 .accumulate = y.accumulate,
                 .bias = bias,
                 .native = native_y_,
                 .fast_accumulate = state.recipe().fast_accumulate});
  if (training && observes) {
    health.measure(ctx, Role::input, input.loss_of(x));
    health.measure(ctx, Role::weight, weight.loss_of(weight_cache.master()));
  }
  if (transposed_dw_) cast.values = {};
  if (cast.transposed_scale) cast.scale = {};
  return cast;
}

void LinearProducts::backward(Context& ctx, const Operand& x, DType activations, const Matrix& dy,
                              const std::optional<Destination>& dx,
                              const std::optional<Destination>& dw) {
  if (!dx && !dw) return;
  CastBuffers cast;
  if (uses_fp8()) {
    QuantizeJob job = role_job(dy, state, Role::grad);
    if (observes) job.observation = pending_of(state, Role::grad);
    cast = CastBuffers(ctx, job.format, dy,
                       {.as_is = dx || !transposed_dw_, .transposed = dw && transposed_dw_},
                       job.scales.per);
    cast.quantize(ctx, job);
  } else if (dy.dtype != activations) {
    cast = CastBuffers(ctx, activations, dy, {.as_is = true});
    convert(ctx, dy, matrix_of(cast.values));
  }
  const Operand grad = cast.values || cast.transposed ? Operand(cast) : Operand(dy);
  if (observes) health.measure(ctx, Role::grad, grad.loss_of(dy));

  if (dx) {
    multiply(ctx, {.a = grad.summing_columns(),
                   .b = weight_cache.get(ctx, state, activations).summing_rows(transposed_dx_),
                   .k = dy.columns,
                   .c = dx->matrix,
                   .accumulate = dx->accumulate,
                   .native = native_dx_});
  }
  if (dw) {
    multiply(ctx, {.a = grad.summing_rows(transposed_dw_),
                   .b = x.summing_rows(transposed_dw_),
                   .k = dy.rows,
                   .c = dw->matrix,
                   .accumulate = dw->accumulate,
                   .native = native_dw_});
  }
}

}  // namespace amaxis
