#include "amaxis/linear_attention/gated_delta.h"

#include <fmt/format.h>

#include "amaxis/reference/gated_delta.h"
#include "check/generator.h"
#include "check/operators.h"
#include "check/tolerance.h"
#include "check/trial.h"

namespace amaxis::tools {
namespace {

using reference::Matrix;

void run(Trial& trial) {
  Context& ctx = trial.ctx();
  const SequencePlan plan(ctx, trial.integers("offsets"));
  const DeltaInputs in{trial.input("q"),
                       trial.input("k"),
                       trial.input("v"),
                       trial.input("g"),
                       trial.input("beta"),
                       trial.input("initial_state"),
                       &plan};
  const DeltaOptions options{trial.params().number("scale")};
  const DeltaResults results{trial.result_like("out", in.v),
                             trial.result_like("final_state", in.initial_state)};
  const bool recurrent = trial.mode() == "recurrent";
  if (recurrent) gated_delta_recurrent(ctx, in, results, options);

  // Backward always follows the chunked pass.
  const DeltaResults unchecked{trial.result_like("chunked out", in.v)};
  const ChunkStates saved = gated_delta(ctx, in, recurrent ? unchecked : results, options);
  gated_delta_backward(
      ctx, in, saved, {trial.input("dout"), trial.optional_input("dfinal_state")},
      {trial.result_like("dq", in.q), trial.result_like("dk", in.k), trial.result_like("dv", in.v),
       trial.result_like("dg", in.g), trial.result_like("dbeta", in.beta),
       trial.result_like("dinitial_state", in.initial_state)},
      options);
}

struct Spec {
  DType dtype = DType::bf16;
  bool per_channel = false;
  std::vector<std::int64_t> offsets = {0, 70};
  std::int64_t heads = 1;
  std::int64_t key_heads = 1;
  std::int64_t keys = 64;
  std::int64_t values = keys;
  double mean_gate = -0.05;
};

void add_case(Generator& generator, const Spec& spec) {
  const float scale = 1 / std::sqrt(static_cast<float>(spec.keys));
  generator.begin(
      fmt::format("{}, gates by {} near {}, offsets {}, {}/{} heads of {}/{}",
                  to_string(spec.dtype), spec.per_channel ? "channel" : "head", spec.mean_gate,
                  fmt::join(spec.offsets, " "), spec.key_heads, spec.heads, spec.keys, spec.values),
      {{{"scale", fmt::to_string(scale)}}});
  generator.input("offsets", spec.offsets);
  const std::int64_t tokens = spec.offsets.back();
  const Shape keys{tokens, spec.key_heads, spec.keys};
  const Shape values{tokens, spec.heads, spec.values};
  const Shape per_head{tokens, spec.heads};
  const Shape states{std::ssize(spec.offsets) - 1, spec.heads, spec.keys, spec.values};
  const auto unit_rows = [&] {
    return generator.random(tokens * spec.key_heads, spec.keys, scale);
  };
  const auto magnitudes = [&](std::int64_t size) -> Matrix {
    return generator.random(tokens * spec.heads, size).cwiseAbs();
  };
  const reference::DeltaProblem problem{
      {generator.input("q", unit_rows(), spec.dtype, keys),
       generator.input("k", unit_rows(), spec.dtype, keys),
       generator.random_input("v", spec.dtype, values),
       generator.input("g", spec.mean_gate * magnitudes(spec.per_channel ? spec.keys : 1),
                       DType::f32, spec.per_channel ? values.with(-1, spec.keys) : per_head),
       generator.input("beta", magnitudes(1).cwiseMin(1.0), DType::f32, per_head),
       generator.random_input("initial_state", DType::f32, states)},
      spec.offsets,
      spec.heads,
      spec.key_heads,
      scale};
  const Matrix dout = generator.random_input("dout", spec.dtype, values);
  const auto solution = reference::gated_delta(
      problem, dout, generator.random_input("dfinal_state", DType::f32, states));

  const auto expect = [&](const std::string& name, const Matrix& result) {
    generator.expect(name, result, delta_rule_limit(result.norm(), result.size(), spec.dtype));
  };
  expect("out", solution.out);
  expect("final_state", solution.final_state);
  expect("dq", solution.gradients.q);
  expect("dk", solution.gradients.k);
  expect("dv", solution.gradients.v);
  expect("dg", solution.gradients.g);
  expect("dbeta", solution.gradients.beta);
  expect("dinitial_state", solution.gradients.initial_state);
  generator.finish();
}

void generate(Generator& generator) {
  for (const bool per_channel : {false, true}) {
    for (const DType dtype : kFloatTypes) {
      add_case(generator,
               {.dtype = dtype, .per_channel = per_channel, .offsets = {0, 0, 5, 75}, .heads = 2});
      add_case(generator,
               {.dtype = dtype, .per_channel = per_channel, .keys = 128, .mean_gate = -2});
    }
    add_case(generator,
             {.per_channel = per_channel, .heads = 4, .key_heads = 2, .keys = 20, .values = 7});
    add_case(generator, {.per_channel = per_channel, .keys = 40, .values = 72});
    add_case(generator,
             {.per_channel = per_channel, .offsets = {0, 20}, .keys = 256, .values = 16});
    if (!generator.options().large) continue;
    add_case(generator, {.per_channel = per_channel,
                         .offsets = {0, 700, 1000},
                         .heads = 8,
                         .key_heads = 4,
                         .keys = 128});
  }
}

}  // namespace

Operator gated_delta_operator() {
  return {"gated_delta", run, generate, {"chunked", "recurrent"}};
}

}  // namespace amaxis::tools
