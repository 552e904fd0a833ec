#include "amaxis/fp8/internal/scale_arguments.h"

#include <fmt/core.h>

namespace amaxis {
namespace {

Scales viewed(const Check::Argument& argument, const TensorView& view, ScalePer per) {
  argument.dtype(DType::f32);
  auto* data = view.data<float>();
  if (per == ScalePer::tensor) return {data};
  if (per != ScalePer::row) return {data, per, view.stride(0), view.stride(1)};
  argument.contiguous();
  return {data, per, 1};
}

}  // namespace

Scales scales_of(const Check::Argument& argument, const TensorView& view, ScalePer per,
                 const Shape& codes) {
  if (per == ScalePer::tensor) {
    argument.scalar();
  } else {
    argument.shape(scales_shape(per, codes[0], codes[1]));
  }
  return viewed(argument, view, per);
}

Scales scales_by_shape(const Check::Argument& argument, const TensorView& view, const Shape& codes,
                       bool flipped) {
  if (view.elements() == 1) return viewed(argument, view, ScalePer::tensor);
  const auto shape_for = [&](ScalePer per) {
    const Shape shape = scales_shape(per, codes[0], codes[1]);
    return flipped ? Shape{shape[1], shape[0]} : shape;
  };
  // Where two shapes are equal, so are their meanings. Only a vector must be contiguous.
  for (const ScalePer per : {ScalePer::row, ScalePer::run, ScalePer::tile}) {
    if (view.shape() != shape_for(per)) continue;
    const bool strided_run = !view.is_contiguous() && view.shape() == shape_for(ScalePer::run);
    return viewed(argument, flipped ? view.transpose(0, 1) : view,
                  strided_run ? ScalePer::run : per);
  }
  argument.refuse(
      fmt::format("one value or shape {}, {} or {}", to_string(shape_for(ScalePer::row)),
                  to_string(shape_for(ScalePer::run)), to_string(shape_for(ScalePer::tile))),
      to_string(view.shape()));
}

}  // namespace amaxis
