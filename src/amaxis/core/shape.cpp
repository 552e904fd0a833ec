#include "amaxis/core/shape.h"

#include <algorithm>

#include "amaxis/core/internal/fail.h"

namespace amaxis {

Shape::Shape(std::initializer_list<std::int64_t> sizes)
    : Shape(std::span(sizes.begin(), sizes.size())) {}

Shape::Shape(std::span<const std::int64_t> sizes) : rank_(static_cast<int>(sizes.size())) {
  if (sizes.size() > kMaxRank) {
    fail("shape: expected at most {} axes, got {}", kMaxRank, sizes.size());
  }
  std::copy(sizes.begin(), sizes.end(), sizes_.begin());
}

int Shape::position(int axis) const {
  if (axis < -rank_ || axis >= rank_) fail("shape {} has no axis {}", to_string(*this), axis);
  return axis < 0 ? axis + rank_ : axis;
}

Shape Shape::with(int axis, std::int64_t size) const {
  Shape changed = *this;
  changed[axis] = size;
  return changed;
}

std::int64_t Shape::elements() const {
  // Leaves room to multiply by an element size. Zero sizes are left out of the bound, because
  // strides are still products of the other sizes.
  constexpr std::int64_t kMaxElements = std::int64_t{1} << 56;
  std::int64_t product = 1;
  bool empty = false;
  for (const std::int64_t size : *this) {
    if (size < 0) fail("shape {} has a negative size", to_string(*this));
    if (size == 0) {
      empty = true;
    } else if (__builtin_mul_overflow(product, size, &product) || product > kMaxElements) {
      fail("shape {} is too large for memory", to_string(*this));
    }
  }
  return empty ? 0 : product;
}

std::string to_string(const Shape& shape) {
  std::string text = "[";
  for (const std::int64_t size : shape) {
    if (text.size() > 1) text += ", ";
    text += std::to_string(size);
  }
  return text + "]";
}

}  // namespace amaxis
