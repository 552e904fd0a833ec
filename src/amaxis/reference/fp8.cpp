#include "amaxis/reference/fp8.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

namespace amaxis::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr int kSignBit = 0x80;
constexpr int kNanCode = 0x7F;
constexpr int kE5m2InfinityCode = 0x7C;

// Every finite value that is not negative, in rising order. A value's index is its code.
std::vector<double> list_magnitudes(int mantissa_bits, int bias, double largest) {
  const int steps = 1 << mantissa_bits;
  std::vector<double> values{0.0};
  for (int code = 1; values.back() < largest; ++code) {
    const int exponent = code / steps;
    const double fraction = static_cast<double>(code % steps) / steps;
    values.push_back(exponent == 0 ? std::ldexp(fraction, 1 - bias)
                                   : std::ldexp(1 + fraction, exponent - bias));
  }
  return values;
}

const std::vector<double>& magnitudes(DType format) {
  static const std::vector<double> e4m3 = list_magnitudes(3, 7, 448);
  static const std::vector<double> e5m2 = list_magnitudes(2, 15, 57344);
  return format == DType::e4m3 ? e4m3 : e5m2;
}

double round_value(double value, DType dtype) {
  if (value == 0 || !std::isfinite(value)) return value;
  const int mantissa_bits = dtype == DType::f32 ? 23 : dtype == DType::f16 ? 10 : 7;
  const int max_exponent = dtype == DType::f16 ? 15 : 127;
  const double step = std::ldexp(1, std::max(std::ilogb(value), 1 - max_exponent) - mantissa_bits);
  const double rounded = std::nearbyint(value / step) * step;
  return std::abs(rounded) < std::ldexp(2, max_exponent) ? rounded : value * kInfinity;
}

// 0 for a tensor that is empty or holds a NaN or an infinity.
float amax_of(const Matrix& x) {
  return x.size() > 0 && x.allFinite() ? static_cast<float>(x.cwiseAbs().maxCoeff()) : 0.0f;
}

ScaleOptions scale_options(const LayerRecipe& recipe) {
  return {.margin = recipe.margin, .power_of_two_scale = recipe.power_of_two_scale};
}

// `history` is the role's (amax, invalid) pairs, newest first.
void set_scale(const LayerRecipe& recipe, Role role, std::span<const float> history,
               ScalingSnapshot& state) {
  const auto window = recipe.amax_compute_algo == AmaxComputeAlgo::max ? history : history.first(2);
  float largest = 0;
  bool any_invalid = false;
  for (std::size_t i = 0; i < window.size(); i += 2) {
    const bool invalid = window[i + 1] != 0;
    any_invalid = any_invalid || invalid;
    if (!invalid) largest = std::max(largest, window[i]);
  }

  const int r = static_cast<int>(role);
  if (recipe.on_bad_amax == OnBadAmax::reset && (any_invalid || largest == 0)) {
    state.scales[r] = 1;
  } else if (largest > 0) {
    state.scales[r] = scale_of(largest, recipe.formats[role], scale_options(recipe));
    state.primed[r] = true;
  }
}

// A tensor as a product sees it.
Matrix operand(Linear& layer, const Matrix& x, Role role, const DelayedOptions& options) {
  if (layer.scaling.recipe.scaling == Scaling::none) return round_to(x, layer.dtype);
  return layer.scaling.quantize(x, role, options).values();
}

}  // namespace

double decode(std::uint8_t code, DType format) {
  const std::vector<double>& table = magnitudes(format);
  const int index = code & ~kSignBit;
  const double sign = code == index ? 1 : -1;
  if (index < std::ssize(table)) return sign * table[index];
  return format == DType::e5m2 && index == kE5m2InfinityCode ? sign * kInfinity : kNan;
}

std::uint8_t encode(double value, DType format) {
  const int sign = std::signbit(value) ? kSignBit : 0;
  if (std::isinf(value) && format == DType::e5m2) return sign | kE5m2InfinityCode;
  if (!std::isfinite(value)) return kNanCode;

  const std::vector<double>& table = magnitudes(format);
  const double magnitude = std::min(std::abs(value), table.back());
  const auto above = std::lower_bound(table.begin() + 1, table.end(), magnitude) - table.begin();
  const double middle = (table[above - 1] + table[above]) / 2;
  const bool up = magnitude > middle || (magnitude == middle && above % 2 == 0);
  return sign | (up ? above : above - 1);
}

Matrix round_to(const Matrix& x, DType dtype) {
  return x.unaryExpr([dtype](double value) { return round_value(value, dtype); });
}

float scale_of(float amax, DType format, const ScaleOptions& options) {
  const auto target = static_cast<float>(std::ldexp(magnitudes(format).back(), -options.margin));
  const float scale = std::clamp(amax / target, 0x1p-126f, 0x1p127f);
  const float power_below = std::ldexp(1.0f, std::ilogb(scale));
  return options.power_of_two_scale && scale != power_below ? 2 * power_below : scale;
}

Matrix Quantized::decoded() const {
  return codes.unaryExpr([this](std::uint8_t code) { return decode(code, format); });
}

Matrix Quantized::values() const {
  return decoded() * static_cast<double>(scale);
}

Quantized quantize(const Matrix& x, DType format, float scale) {
  // The quotient is rounded to FP32 first, which decides ties and overflow.
  const auto cast = [=](double value) { return encode(static_cast<float>(value) / scale, format); };
  return {.codes = x.unaryExpr(cast), .format = format, .scale = scale};
}

Quantized quantize_current(const Matrix& x, DType format, const ScaleOptions& options) {
  const float amax = amax_of(x);
  return quantize(x, format, amax > 0 ? scale_of(amax, format, options) : 1.0f);
}

DelayedScaling::DelayedScaling(const LayerRecipe& settings) : recipe(settings) {
  state.history.assign(std::size(kRoles) * recipe.amax_history_len * 2, 0.0f);
  state.primed.fill(recipe.first_step == FirstStep::unit);
}

Quantized DelayedScaling::quantize(const Matrix& x, Role role, const DelayedOptions& options) {
  const int r = static_cast<int>(role);
  if (options.observe && x.size() > 0) {
    const float observation[] = {amax_of(x), x.allFinite() ? 0.0f : 1.0f, 1.0f};
    for (int i = 0; i < 3; ++i) {
      state.pending[3 * r + i] = std::max(state.pending[3 * r + i], observation[i]);
    }
  }
  if (recipe.scaling == Scaling::delayed && state.primed[r]) {
    return reference::quantize(x, recipe.formats[role], state.scales[r]);
  }
  return quantize_current(x, recipe.formats[role], scale_options(recipe));
}

void DelayedScaling::advance() {
  ++state.step;
  const int floats = recipe.amax_history_len * 2;
  for (const Role role : kRoles) {
    const int r = static_cast<int>(role);
    const std::span<const float> pending = std::span(state.pending).subspan(3 * r, 3);
    if (pending[2] == 0) continue;

    const std::span<float> history = std::span(state.history).subspan(r * floats, floats);
    std::shift_right(history.begin(), history.end(), 2);
    std::copy_n(pending.begin(), 2, history.begin());
    if (state.step % recipe.scaling_interval == 0) set_scale(recipe, role, history, state);
  }
  state.pending.fill(0);
}

Matrix scaled_mm(const Matrix& a, const Matrix& b, const Matrix& scale_a, const Matrix& scale_b) {
  Matrix c = a * b;
  for (Eigen::Index i = 0; i < c.rows(); ++i) {
    for (Eigen::Index j = 0; j < c.cols(); ++j) {
      c(i, j) *= scale_a(scale_a.size() == 1 ? 0 : i) * scale_b(scale_b.size() == 1 ? 0 : j);
    }
  }
  return c;
}

Linear::Forward Linear::forward(const Matrix& x, const DelayedOptions& options) {
  Forward result;
  result.x = operand(*this, x, Role::input, options);
  result.weight = operand(*this, weight, Role::weight, options);
  result.y = result.x * Matrix(result.weight.transpose());
  if (bias.size() > 0) result.y.rowwise() += bias.row(0);
  return result;
}

Linear::Backward Linear::backward(const Forward& saved, const Matrix& dy) {
  const Matrix cast_dy = operand(*this, dy, Role::grad, {});
  return {.dx = cast_dy * saved.weight,
          .dweight = Matrix(cast_dy.transpose()) * saved.x,
          .dbias = dy.colwise().sum()};
}

}  // namespace amaxis::reference
