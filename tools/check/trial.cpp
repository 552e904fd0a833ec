#include "check/trial.h"

#include <fmt/core.h>

#include <cmath>
#include <cstdint>
#include <optional>

#include "amaxis/core/copy.h"
#include "amaxis/core/error.h"

namespace amaxis::tools {
namespace {

constexpr std::uint8_t kNanByte = 0xFF;  // repeated, a NaN in every float and FP8 type

bool is_nan(double value, DType dtype) {
  if (!is_fp8(dtype)) return std::isnan(value);
  const double magnitude = value >= 0x80 ? value - 0x80 : value;
  return magnitude > (dtype == DType::e4m3 ? 0x7E : 0x7C) && magnitude <= 0x7F;
}

// Walks one result, piece by piece, beside what was expected.
class Comparison {
 public:
  explicit Comparison(const Expected& expected) : expected_(expected) {}

  void add(const std::vector<float>& piece, DType dtype) {
    for (const double got : piece) {
      const double wanted = expected_.values[position_];
      const bool equal = got == wanted || (is_nan(got, dtype) && is_nan(wanted, dtype));
      const bool allowed = expected_.max_error == 0 ? equal : std::isfinite(got);
      if (!allowed && wrong_++ == 0) {
        first_wrong_ = fmt::format("element {} is {}, expected {}", position_, got, wanted);
      }
      squared_error_ += (got - wanted) * (got - wanted);
      ++position_;
    }
  }

  std::optional<std::string> fault() const {
    if (wrong_ > 0) return fmt::format("{} of {} are wrong; {}", wrong_, position_, first_wrong_);
    const double error = std::sqrt(squared_error_);
    if (expected_.max_error == 0 || error <= expected_.max_error) return std::nullopt;
    return fmt::format("error {:.3g} is over the limit {:.3g}", error, expected_.max_error);
  }

 private:
  const Expected& expected_;
  std::int64_t position_ = 0;
  std::int64_t wrong_ = 0;
  double squared_error_ = 0;
  std::string first_wrong_;
};

std::optional<std::string> compare(Context& ctx, const std::vector<Tensor>& pieces,
                                   const Expected& expected) {
  std::int64_t elements = 0;
  for (const Tensor& piece : pieces) {
    elements += piece.elements();
  }
  if (elements != std::ssize(expected.values)) {
    return fmt::format("has {} elements, expected {}", elements, expected.values.size());
  }

  Comparison comparison(expected);
  for (const Tensor& piece : pieces) {
    const DType stored = is_fp8(piece.dtype()) ? DType::u8 : piece.dtype();
    comparison.add(to_floats(ctx, piece.reinterpret(stored)), piece.dtype());
  }
  return comparison.fault();
}

}  // namespace

bool Trial::has_input(const std::string& name) const {
  return case_.tensors.contains("in." + name);
}

TensorView Trial::host_input(const std::string& name) const {
  return case_.tensors.at("in." + name);
}

std::vector<std::int64_t> Trial::integers(const std::string& name) const {
  const TensorView host = host_input(name);
  if (host.dtype() == DType::i32)
    return {host.data<std::int32_t>(), host.data<std::int32_t>() + host.elements()};
  if (host.dtype() == DType::i64)
    return {host.data<std::int64_t>(), host.data<std::int64_t>() + host.elements()};
  throw Error(
      fmt::format("in.{}: expected dtype i32 or i64, got {}", name, to_string(host.dtype())));
}

TensorView Trial::input(const std::string& name) {
  const TensorView host = host_input(name);
  const TensorView device = inputs_.emplace_back(ctx_, host.dtype(), host.shape());
  copy(ctx_, host, device);
  return device;
}

TensorView Trial::optional_input(const std::string& name) {
  return has_input(name) ? input(name) : TensorView();
}

TensorView Trial::result(const std::string& name, DType dtype, const Shape& shape) {
  const TensorView piece = results_[name].emplace_back(ctx_, dtype, shape);
  const std::vector<std::uint8_t> poison(piece.bytes(), kNanByte);
  copy(ctx_, TensorView(poison.data(), dtype, Device::cpu(), shape), piece);
  return piece;
}

TensorView Trial::result_from(const std::string& name, const TensorView& initial) {
  const TensorView piece = results_[name].emplace_back(ctx_, initial.dtype(), initial.shape());
  copy(ctx_, initial, piece);
  return piece;
}

std::vector<std::string> Trial::faults() const {
  std::vector<std::string> found;
  for (const auto& [name, expected] : case_.expected) {
    const auto pieces = results_.find(name);
    if (pieces == results_.end()) {
      found.push_back(name + ": was not computed");
    } else if (const auto fault = compare(ctx_, pieces->second, expected)) {
      found.push_back(name + ": " + *fault);
    }
  }
  return found;
}

}  // namespace amaxis::tools
