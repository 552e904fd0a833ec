#include <fmt/core.h>

#include <cmath>
#include <limits>

#include "amaxis/core/copy.h"
#include "amaxis/core/error.h"
#include "amaxis/fp8/advance.h"
#include "amaxis/fp8/quantize.h"
#include "amaxis/recipe/recipe.h"
#include "check/generator.h"
#include "check/operators.h"
#include "check/trial.h"

namespace amaxis::tools {
namespace {

using reference::Codes;
using reference::Matrix;

constexpr int kRoleCount = std::size(kRoles);

void cast_if_seen(Trial& trial, const TensorView& x, bool seen, ScalingState& state, Role role) {
  const DType format = state.recipe().formats[role];
  Fp8Output out{.codes = trial.result("codes", format, x.shape()),
                .scale = trial.result("used_scales", DType::f32, {1})};
  if (trial.expects("transposed")) {
    out.transposed = trial.result("transposed", format, {x.size(1), x.size(0)});
  }
  if (seen) return quantize_delayed(trial.ctx(), x, state, role, out);
  for (const TensorView& unused : {out.codes, out.transposed, out.scale}) {
    if (unused) zero(trial.ctx(), unused);
  }
}

void run(Trial& trial) {
  Context& ctx = trial.ctx();
  const TensorView x = trial.input("x");
  const TensorView seen_view = trial.host_input("seen");
  if (x.rank() != 5 || x.size(1) == 0 || x.size(2) != kRoleCount ||
      seen_view.shape() != Shape{x.size(0), x.size(1), kRoleCount}) {
    throw Error(fmt::format(
        "expected x [steps, calls, 3, rows, columns] and seen [steps, calls, 3], got {} and {}",
        to_string(x.shape()), to_string(seen_view.shape())));
  }
  const std::vector<float> seen = to_floats(ctx, seen_view);
  ScalingState state(ctx, Recipe::parse(trial.params().text("recipe")).resolve("layer"));
  const ScalingGroup group(ctx, {&state});

  auto is_seen = seen.begin();
  for (std::int64_t step = 0; step < x.size(0); ++step) {
    for (std::int64_t call = 0; call < x.size(1); ++call) {
      for (const Role role : kRoles) {
        const TensorView tensor =
            x.select(0, step).select(0, call).select(0, static_cast<int>(role));
        cast_if_seen(trial, tensor, *is_seen++ != 0, state, role);
      }
    }
    delayed_advance(ctx, group);
  }

  const ScalingSnapshot end = state.read(ctx);
  trial.result_from("history", TensorView(end.history.data(), DType::f32, Device::cpu(),
                                          {std::ssize(end.history)}));
  trial.result_from("step", TensorView(&end.step, DType::i64, Device::cpu(), {1}));
}

struct Spec {
  std::string fields{};  // more of the recipe, each with a comma before it
  DType dtype = DType::bf16;
  bool transposed = false;
  std::int64_t steps = 16;
  std::int64_t calls = 2;
  std::int64_t rows = 5;
  std::int64_t columns = 21;
};

// Sizes swing between tensors, so that stored scales both clip and waste range. Now and then a
// tensor is all zero, or holds a NaN or an infinity.
Matrix random_tensors(Generator& generator, const Spec& spec, std::int64_t count) {
  Matrix x(count * spec.rows, spec.columns);
  for (std::int64_t i = 0; i < count; ++i) {
    Matrix tensor = generator.random(spec.rows, spec.columns, std::exp2(generator.pick(12) - 8));
    const int event = generator.pick(24);
    if (event == 0) tensor.setZero();
    if (event == 1) tensor(tensor.size() - 1) = std::numeric_limits<double>::quiet_NaN();
    if (event == 2) tensor(0) = -std::numeric_limits<double>::infinity();
    x.middleRows(i * spec.rows, spec.rows) = tensor;
  }
  return x;
}

void add_case(Generator& generator, const Spec& spec) {
  const std::string recipe = fmt::format(R"({{"scaling": "delayed"{}}})", spec.fields);
  generator.begin(fmt::format("{}x{} {}{}, {}", spec.rows, spec.columns, to_string(spec.dtype),
                              spec.transposed ? ", transposed too" : "", recipe),
                  {{{"recipe", recipe}}});
  const std::int64_t per_step = spec.calls * kRoleCount;
  const std::int64_t count = spec.steps * per_step;
  const Matrix x = generator.input("x", random_tensors(generator, spec, count), spec.dtype,
                                   {spec.steps, spec.calls, kRoleCount, spec.rows, spec.columns});

  reference::DelayedScaling scaling(Recipe::parse(recipe).resolve("layer"));
  Codes seen(1, count);
  for (std::int64_t i = 0; i < count; ++i) {
    seen(i) = generator.pick(4) != 0 ? 1 : 0;
    reference::Quantized cast{.codes = Codes::Zero(spec.rows, spec.columns), .scale = 0};
    if (seen(i) != 0) {
      cast = scaling.quantize(x.middleRows(i * spec.rows, spec.rows), kRoles[i % kRoleCount]);
    }
    generator.expect("codes", cast.codes);
    generator.expect("used_scales", cast.scale);
    if (spec.transposed) generator.expect("transposed", Codes(cast.codes.transpose()));
    if ((i + 1) % per_step == 0) scaling.advance();
  }
  generator.input("seen", seen, {spec.steps, spec.calls, kRoleCount});
  for (const float value : scaling.state.history) {
    generator.expect("history", value);
  }
  generator.expect("step", static_cast<double>(scaling.state.step));
  generator.finish();
}

void generate(Generator& generator) {
  for (const DType dtype : kFloatTypes) {
    add_case(generator, {.dtype = dtype});
    add_case(generator,
             {.dtype = dtype, .transposed = true, .steps = 3, .rows = 32, .columns = 64});
  }
  for (const char* fields : {
           R"(, "amax_history_len": 1)",
           R"(, "amax_history_len": 1100)",
           R"(, "amax_history_len": 3, "on_bad_amax": "reset")",
           R"(, "amax_history_len": 3, "on_bad_amax": "reset", "first_step": "unit")",
           R"(, "amax_compute_algo": "most_recent", "margin": 2)",
           R"(, "scaling_interval": 3, "power_of_two_scale": true)",
           R"(, "formats": {"input": "e5m2", "weight": "e5m2", "grad": "e4m3"})",
       }) {
    add_case(generator, {.fields = fields, .transposed = true});
  }
  if (!generator.options().large) return;
  add_case(generator, {.steps = 2, .calls = 1, .rows = 2048, .columns = 2048});
  add_case(generator, {.transposed = true, .steps = 2, .calls = 1, .rows = 2048, .columns = 2048});
}

}  // namespace

Operator delayed_scaling_operator() {
  return {.name = "delayed_scaling", .run = run, .generate = generate};
}

}  // namespace amaxis::tools
