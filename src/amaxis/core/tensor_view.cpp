#include "amaxis/core/tensor_view.h"

#include <algorithm>
#include <cstddef>
#include <optional>
#include <utility>

#include "amaxis/core/internal/fail.h"

namespace amaxis {
namespace {

Shape contiguous_strides(const Shape& shape) {
  shape.elements();  // refuses sizes whose products overflow
  Shape strides = shape;
  std::int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  return strides;
}

// Walks both shapes from the last axis. Each run of old axes that is evenly spaced in memory can
// be split and merged freely, but no new axis may span two runs.
std::optional<Shape> reshaped_strides(const TensorView& view, const Shape& shape) {
  Shape strides = shape;
  int old_axis = view.rank() - 1;
  std::int64_t stride = 1;
  std::int64_t left_in_run = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    while (left_in_run % shape[axis] != 0) {
      const std::int64_t size = view.size(old_axis);
      const std::int64_t old_stride = view.stride(old_axis--);
      if (size == 1) continue;
      if (left_in_run == 1) stride = old_stride;
      if (old_stride != stride * left_in_run) return std::nullopt;
      left_in_run *= size;
    }
    strides[axis] = stride;
    stride *= shape[axis];
    left_in_run /= shape[axis];
  }
  return strides;
}

}  // namespace

TensorView::TensorView(void* data, DType dtype, Device device, const Shape& shape)
    : TensorView(data, dtype, device, shape, contiguous_strides(shape)) {}

TensorView::TensorView(void* data, DType dtype, Device device, const Shape& shape,
                       const Shape& strides)
    : data_(data),
      shape_(shape),
      strides_(strides),
      device_(device),
      dtype_(dtype),
      present_(true) {
  const bool negative = std::any_of(strides.begin(), strides.end(), [](auto s) { return s < 0; });
  if (strides.rank() != shape.rank() || negative) {
    fail("tensor of shape {}: expected {} strides of 0 or more, got {}", to_string(shape),
         shape.rank(), to_string(strides));
  }
  for (int axis = 0; axis < rank(); ++axis) {
    Shape{shape[axis], strides[axis]}.elements();  // refuses offsets that overflow
  }
  if (shape.elements() > 0 && data == nullptr) {
    fail("tensor of shape {}: the data pointer is null", to_string(shape));
  }
  if (reinterpret_cast<std::uintptr_t>(data) % size_of(dtype) != 0) {
    fail("tensor of shape {}: {} data must be aligned to {} bytes, got address {}",
         to_string(shape), to_string(dtype), size_of(dtype), data);
  }
}

TensorView::TensorView(const void* data, DType dtype, Device device, const Shape& shape)
    : TensorView(data, dtype, device, shape, contiguous_strides(shape)) {}

TensorView::TensorView(const void* data, DType dtype, Device device, const Shape& shape,
                       const Shape& strides)
    : TensorView(const_cast<void*>(data), dtype, device, shape, strides) {
  read_only_ = true;
}

bool TensorView::is_contiguous() const {
  if (elements() == 0) return true;
  std::int64_t expected = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (size(axis) != 1 && stride(axis) != expected) return false;
    expected *= size(axis);
  }
  return true;
}

TensorView TensorView::slice(int axis, std::int64_t begin, std::int64_t end) const {
  if (begin < 0 || begin > end || end > size(axis)) {
    fail("slice: {} to {} is outside axis {} of shape {}", begin, end, axis, to_string(shape_));
  }
  TensorView part = *this;
  part.shape_[axis] = end - begin;
  if (part.elements() > 0) part.data_ = data<std::byte>() + begin * stride(axis) * size_of(dtype_);
  return part;
}

TensorView TensorView::select(int axis, std::int64_t index) const {
  TensorView part = slice(axis, index, index + 1);
  for (int moved = axis < 0 ? axis + rank() : axis; moved + 1 < rank(); ++moved) {
    part = part.transpose(moved, moved + 1);
  }
  part.shape_ = Shape(std::span(part.shape_.begin(), rank() - 1));
  part.strides_ = Shape(std::span(part.strides_.begin(), rank() - 1));
  return part;
}

TensorView TensorView::transpose(int axis, int other_axis) const {
  TensorView swapped = *this;
  std::swap(swapped.shape_[axis], swapped.shape_[other_axis]);
  std::swap(swapped.strides_[axis], swapped.strides_[other_axis]);
  return swapped;
}

TensorView TensorView::reshape(const Shape& shape) const {
  if (shape.elements() != elements()) {
    fail("reshape: {} and {} differ in size", to_string(shape_), to_string(shape));
  }
  const auto strides = is_contiguous() ? contiguous_strides(shape) : reshaped_strides(*this, shape);
  if (!strides) {
    fail("reshape: {} with strides {} cannot be viewed as {}", to_string(shape_),
         to_string(strides_), to_string(shape));
  }
  TensorView reshaped = *this;
  reshaped.shape_ = shape;
  reshaped.strides_ = *strides;
  return reshaped;
}

TensorView TensorView::reinterpret(DType dtype) const {
  if (size_of(dtype) != size_of(dtype_)) {
    fail("reinterpret: {} and {} differ in size", to_string(dtype_), to_string(dtype));
  }
  TensorView changed = *this;
  changed.dtype_ = dtype;
  return changed;
}

}  // namespace amaxis
