#include "amaxis/layers/internal/projection.h"

#include "amaxis/core/internal/fail.h"

namespace amaxis {

Masters::Masters(const Check& check, int rank, const TensorView& weight_view,
                 const TensorView& bias_view, std::optional<DType> codes)
    : weight(weight_view), bias(bias_view), kept(check.context(), {weight, bias}) {
  if (weight.dtype() != codes) check.input("weight", weight).floating();
  weight_rows = check.input("weight", weight).rank(rank).rows();
  if (bias) bias_row = check.input("bias", bias).floating().shape({outputs()}).rows();
}

Destination Masters::check_result(const Check& check, std::string_view argument,
                                  const Output& output, const Shape& shape) const {
  const Matrix matrix = check.output(argument, output.tensor).floating().shape(shape).rows();
  check.apart(argument, output.tensor, "the weight", weight);
  check.apart(argument, output.tensor, "the bias", bias);
  return {matrix, output.accumulates};
}

std::string checked_layer_name(const char* class_name, std::string name) {
  constexpr std::size_t kMaxBytes = 1024;
  if (name.empty() || name.size() > kMaxBytes) {
    fail("{}: name: expected 1 to {} bytes, got {}", class_name, kMaxBytes, name.size());
  }
  return name;
}

}  // namespace amaxis
