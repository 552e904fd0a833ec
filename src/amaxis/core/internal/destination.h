#pragma once

#include "amaxis/core/internal/matrix.h"

namespace amaxis {

/// A validated `Output` as kernels see it, in any float type.
struct Destination {
  Matrix matrix;
  bool accumulate = false;

  /// False if the result is not wanted, or has no elements.
  AMAXIS_PORTABLE explicit operator bool() const { return matrix.data != nullptr; }
};

}  // namespace amaxis
