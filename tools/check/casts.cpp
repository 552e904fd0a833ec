// quantize_current and dequantize.

#include <fmt/core.h>

#include <limits>
#include <optional>

#include "amaxis/fp8/quantize.h"
#include "check/generator.h"
#include "check/operators.h"
#include "check/trial.h"

namespace amaxis::tools {
namespace {

using reference::Codes;
using reference::Matrix;

void run_quantize(Trial& trial) {
  const TensorView x = trial.input("x");
  const DType format = trial.params().dtype("format");
  Fp8Output out{.codes = trial.result("codes", format, x.shape()),
                .scale = trial.result("scale", DType::f32, {1})};
  if (trial.expects("transposed")) {
    const std::int64_t rows = x.shape().with(-1, 1).elements();
    out.transposed = trial.result("transposed", format, {x.size(-1), rows});
  }
  quantize_current(trial.ctx(), x, out,
                   {.margin = trial.params().integer("margin"),
                    .power_of_two_scale = trial.params().flag("power_of_two_scale")});
}

struct QuantizeSpec {
  std::int64_t rows = 37;
  std::int64_t columns = 131;
  DType dtype = DType::bf16;
  DType format = DType::e4m3;
  ScaleOptions scaling{};
  bool transposed = false;
  double deviation = 1;
  std::optional<double> last{};  // replaces the last element, which a kernel's tail must reach
};

void add_quantize(Generator& generator, const QuantizeSpec& spec) {
  std::string name = fmt::format("{}x{} {} to {}", spec.rows, spec.columns, to_string(spec.dtype),
                                 to_string(spec.format));
  if (spec.transposed) name += ", transposed too";
  if (spec.scaling.margin != 0) name += fmt::format(", margin {}", spec.scaling.margin);
  if (spec.scaling.power_of_two_scale) name += ", power of two";
  if (spec.deviation != 1) name += fmt::format(", values near {}", spec.deviation);
  if (spec.last) name += fmt::format(", last value {}", *spec.last);
  generator.begin(name,
                  {{{"format", std::string(to_string(spec.format))},
                    {"margin", std::to_string(spec.scaling.margin)},
                    {"power_of_two_scale", spec.scaling.power_of_two_scale ? "true" : "false"}}});

  Matrix x = generator.random(spec.rows, spec.columns, spec.deviation);
  if (spec.last) x(spec.rows - 1, spec.columns - 1) = *spec.last;
  x = generator.input("x", x, spec.dtype);

  const reference::Quantized cast = reference::quantize_current(x, spec.format, spec.scaling);
  generator.expect("codes", cast.codes);
  generator.expect("scale", cast.scale);
  if (spec.transposed) generator.expect("transposed", Codes(cast.codes.transpose()));
  generator.finish();
}

void generate_quantize(Generator& generator) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  for (const DType format : kFp8Types) {
    for (const DType dtype : kFloatTypes) {
      for (const bool transposed : {false, true}) {
        QuantizeSpec spec{.dtype = dtype, .format = format, .transposed = transposed};
        add_quantize(generator, spec);
        spec.rows = 128;
        spec.columns = 256;
        add_quantize(generator, spec);
      }
    }
    for (const double last : {1e6, -kInfinity, kNan}) {
      add_quantize(generator, {.format = format, .last = last});
    }
    for (const double deviation : {1e-38, 1e37}) {
      add_quantize(generator, {.dtype = DType::f32, .format = format, .deviation = deviation});
    }
    add_quantize(generator, {.format = format, .scaling = {.margin = 3}});
    add_quantize(generator, {.format = format, .scaling = {.power_of_two_scale = true}});
    add_quantize(generator, {.rows = 0, .format = format, .transposed = true});
    add_quantize(generator, {.rows = 1, .columns = 1, .format = format, .last = -0.0});
  }
  if (!generator.options().large) return;
  for (const bool transposed : {false, true}) {
    add_quantize(generator, {.rows = 4096, .columns = 4096, .transposed = transposed, .last = 9});
    add_quantize(generator, {.rows = 2051, .columns = 4099, .transposed = transposed, .last = 9});
  }
}

void run_dequantize(Trial& trial) {
  const TensorView codes = trial.input("codes").reinterpret(trial.params().dtype("format"));
  dequantize(trial.ctx(), codes, trial.input("scale"),
             trial.result("x", trial.params().dtype("dtype"), codes.shape()));
}

void generate_dequantize(Generator& generator) {
  Codes codes(5, 259);  // every code, in a vector's body and in its tail
  for (Eigen::Index i = 0; i < codes.size(); ++i) {
    codes(i) = static_cast<std::uint8_t>(i);
  }
  for (const DType format : kFp8Types) {
    for (const DType dtype : kFloatTypes) {
      generator.begin(
          fmt::format("every {} code to {}", to_string(format), to_string(dtype)),
          {{{"format", std::string(to_string(format))}, {"dtype", std::string(to_string(dtype))}}});
      const reference::Quantized cast{.codes = codes, .format = format, .scale = 0.37f};
      generator.input("codes", codes, {codes.rows(), codes.cols()});
      generator.input("scale", Matrix::Constant(1, 1, cast.scale), DType::f32, {1});
      const Matrix products = reference::round_to(cast.values(), DType::f32);
      generator.expect("x", reference::round_to(products, dtype));
      generator.finish();
    }
  }
}

}  // namespace

Operator quantize_current_operator() {
  return {.name = "quantize_current", .run = run_quantize, .generate = generate_quantize};
}

Operator dequantize_operator() {
  return {.name = "dequantize", .run = run_dequantize, .generate = generate_dequantize};
}

}  // namespace amaxis::tools
