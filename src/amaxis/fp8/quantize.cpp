#include "amaxis/fp8/quantize.h"

#include "amaxis/core/internal/dispatch.h"
#include "amaxis/fp8/internal/launch.h"

namespace amaxis {
namespace {

// Validates where a cast writes, and points the job there.
void set_outputs(const Check& check, const TensorView& x, const Fp8Output& out, QuantizeJob& job) {
  if (out.codes || !out.transposed) {
    job.codes = check.output("codes", out.codes).fp8().dtype(job.format).shape(x.shape()).rows();
  }
  if (out.transposed) {
    job.transposed = check.output("transposed", out.transposed)
                         .fp8()
                         .dtype(job.format)
                         .shape({job.x.columns, job.x.rows})
                         .rows();
  }
  check.output("scale", out.scale).dtype(DType::f32).scalar();
  check.apart("codes", out.codes, "x", x);
  check.apart("transposed", out.transposed, "x", x);
  check.apart("transposed", out.transposed, "codes", out.codes);
  check.apart("scale", out.scale, "x", x);
  check.apart("scale", out.scale, "codes", out.codes);
  check.apart("scale", out.scale, "transposed", out.transposed);
  job.used_scale = out.scale.data<float>();
}

}  // namespace

QuantizeJob role_job(const Matrix& x, const ScalingState& state, Role role) {
  const LayerRecipe& recipe = state.recipe();
  QuantizeJob job{.x = x, .format = recipe.formats[role], .rule = scale_rule(recipe, role)};
  if (recipe.scaling == Scaling::delayed) {
    job.primed = &state.record()->primed[static_cast<int>(role)];
    job.stored_scale = &state.record()->scales[static_cast<int>(role)];
  }
  return job;
}

void launch(Context& ctx, const QuantizeJob& job) {
  AMAXIS_DISPATCH(ctx, quantize, job);
}

void quantize_current(Context& ctx, const TensorView& x, const Fp8Output& out,
                      const ScaleOptions& options) {
  const Check check(ctx, "quantize_current");
  if (options.margin < 0 || options.margin > 16) {
    check.refuse("margin", "0 to 16", std::to_string(options.margin));
  }
  QuantizeJob job{.x = check.input("x", x).floating().rows(),
                  .format = out.codes ? out.codes.dtype() : out.transposed.dtype()};
  set_outputs(check, x, out, job);
  job.rule = scale_rule(job.format, options.margin, options.power_of_two_scale);
  launch(ctx, job);
}

void quantize_delayed(Context& ctx, const TensorView& x, ScalingState& state, Role role,
                      const Fp8Output& out, const DelayedOptions& options) {
  const Check check(ctx, "quantize_delayed");
  if (state.device() != ctx.device()) {
    check.refuse("state", "one on " + to_string(ctx.device()),
                 "one on " + to_string(state.device()));
  }
  if (state.recipe().scaling == Scaling::none) {
    check.refuse("state", "a recipe that uses FP8", "scaling none");
  }
  if (role > Role::grad) check.refuse("role", "input, weight or grad", "another value");
  QuantizeJob job = role_job(check.input("x", x).floating().rows(), state, role);
  set_outputs(check, x, out, job);
  if (options.observe) job.observation = pending_of(state, role);
  launch(ctx, job);
}

void dequantize(Context& ctx, const TensorView& codes, const TensorView& scale,
                const TensorView& out) {
  const Check check(ctx, "dequantize");
  const Matrix from = check.input("codes", codes).fp8().rows();
  check.input("scale", scale).dtype(DType::f32).scalar();
  const Matrix to = check.output("out", out).floating().shape(codes.shape()).rows();
  check.apart("out", out, "codes", codes);
  check.apart("out", out, "scale", scale);
  if (from.elements() == 0) return;
  AMAXIS_DISPATCH(ctx, dequantize, DequantizeJob{from, scale.data<float>(), to});
}

}  // namespace amaxis
