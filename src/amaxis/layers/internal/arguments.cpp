#include "amaxis/layers/internal/arguments.h"

#include "amaxis/core/copy.h"

namespace amaxis {

Matrix check_activation(const Check& check, std::string_view name, const TensorView& view) {
  const Matrix rows = check.input(name, view).floating().rows();
  if (view.rank() == 0) check.refuse(name, "at least one axis", "shape []");
  return rows;
}

Indices check_indices(const Check& check, std::string_view name, const TensorView& view,
                      std::int64_t rows) {
  check.input(name, view).contiguous();
  if (view.dtype() != DType::i32 && view.dtype() != DType::i64) {
    check.refuse(name, "dtype i32 or i64", to_string(view.dtype()));
  }
  if (view.elements() != rows) {
    check.refuse(name, "one for each of " + std::to_string(rows) + " rows",
                 "shape " + to_string(view.shape()));
  }
  return {view.data(), view.dtype() == DType::i64};
}

Destination check_result(const Check& check, std::string_view name, const Output& output,
                         const Shape& shape) {
  return {check.output(name, output.tensor).floating().shape(shape).rows(), output.accumulates};
}

Destination check_gradient(const Check& check, std::string_view name, const Output& output,
                           const Shape& shape) {
  return output ? check_result(check, name, output, shape) : Destination{};
}

Destination check_weight_gradient(const Check& check, std::string_view name, const Output& output,
                                  const Shape& shape) {
  if (!output) return {};
  check.output(name, output.tensor).floating().shape(shape).contiguous();
  const TensorView flat = output.tensor.reshape({shape.elements()});
  return {check.output(name, flat).rows(), output.accumulates};
}

void check_apart(const Check& check, std::string_view name, const Output& output,
                 std::initializer_list<NamedTensor> others) {
  for (const NamedTensor& other : others) {
    check.apart(name, output.tensor, other.name, other.view);
  }
}

void emit_empty_sum(Context& ctx, const Output& output) {
  if (output && !output.accumulates) zero(ctx, output.tensor);
}

}  // namespace amaxis
