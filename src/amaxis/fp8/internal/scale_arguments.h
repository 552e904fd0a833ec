#pragma once

// Validates tensors of scales, for [rows, columns] codes.

#include "amaxis/core/internal/check.h"
#include "amaxis/fp8/internal/scales.h"

namespace amaxis {

/// `view` must have the shape that `per` gives.
Scales scales_of(const Check::Argument& argument, const TensorView& view, ScalePer per,
                 const Shape& codes);

/// The shape of `view` tells which elements share a scale. If `flipped`, its axes are in the other
/// order than those of `codes`.
Scales scales_by_shape(const Check::Argument& argument, const TensorView& view, const Shape& codes,
                       bool flipped = false);

}  // namespace amaxis
