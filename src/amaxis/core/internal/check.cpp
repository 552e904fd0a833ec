#include "amaxis/core/internal/check.h"

#include "amaxis/core/internal/fail.h"

namespace amaxis {
namespace {

std::string layout_of(const TensorView& view) {
  return fmt::format("shape {} with strides {}", to_string(view.shape()),
                     to_string(view.strides()));
}

// Elements spanned by the axes whose stride is below `limit`.
std::int64_t extent_below(const TensorView& view, std::int64_t limit) {
  std::int64_t extent = 1;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.stride(axis) < limit) extent += (view.size(axis) - 1) * view.stride(axis);
  }
  return extent;
}

// Each axis must step past everything that the axes of smaller stride span.
bool overlaps_itself(const TensorView& view) {
  if (view.is_contiguous()) return false;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.size(axis) == 1) continue;
    if (view.stride(axis) < extent_below(view, view.stride(axis))) return true;
    for (int other = 0; other < axis; ++other) {
      if (view.size(other) > 1 && view.stride(other) == view.stride(axis)) return true;
    }
  }
  return false;
}

// Bytes that a view touches within each `period`, or more than the period if it does not repeat so.
std::int64_t bytes_per_period(const TensorView& view, std::int64_t period) {
  const std::int64_t element = size_of(view.dtype());
  std::int64_t width = element;
  for (int axis = 0; axis < view.rank(); ++axis) {
    const std::int64_t step = view.stride(axis) * element;
    if (step % period != 0) width += (view.size(axis) - 1) * step;
  }
  return width;
}

bool overlap(const TensorView& first, const TensorView& second) {
  if (first.elements() == 0 || second.elements() == 0) return false;
  const auto address = [](const TensorView& view) { return std::intptr_t(view.data()); };
  const TensorView& low = address(first) <= address(second) ? first : second;
  const TensorView& high = &low == &first ? second : first;
  const std::int64_t distance = address(high) - address(low);
  if (distance >= extent_of(low) * size_of(low.dtype())) return false;

  // Slices of one buffer interleave: they are apart if they take different parts of some stride.
  for (const std::int64_t stride : low.strides()) {
    const std::int64_t period = stride * size_of(low.dtype());
    if (period == 0) continue;
    const std::int64_t shift = distance % period;
    if (bytes_per_period(low, period) <= shift &&
        shift + bytes_per_period(high, period) <= period) {
      return false;
    }
  }
  return true;
}

}  // namespace

std::int64_t extent_of(const TensorView& view) {
  return view.elements() == 0 ? 0 : extent_below(view, INT64_MAX);
}

void Check::refuse(std::string_view reason) const {
  if (layer_.empty()) fail("{}: {}", call_, reason);
  fail("layer '{}': {}: {}", layer_, call_, reason);
}

void Check::refuse(std::string_view name, std::string_view expected, std::string_view got) const {
  refuse(fmt::format("{}: expected {}, got {}", name, expected, got));
}

Check::Argument Check::input(std::string_view name, const TensorView& view) const {
  if (!view) refuse(name, "a tensor", "none");
  if (view.device() != device_) {
    refuse(name, "a tensor on " + to_string(device_), "one on " + to_string(view.device()));
  }
  return {*this, name, view};
}

Check::Argument Check::output(std::string_view name, const TensorView& view) const {
  return input(name, view).writable();
}

Check::Argument Check::host_or_device(std::string_view name, const TensorView& view) const {
  return view && !view.device().is_cuda() ? Argument(*this, name, view) : input(name, view);
}

void Check::apart(std::string_view name, const TensorView& view, std::string_view other_name,
                  const TensorView& other) const {
  if (overlap(view, other)) {
    refuse(name, "memory of its own", fmt::format("memory that overlaps {}", other_name));
  }
}

void Check::all_apart(std::initializer_list<NamedTensor> results,
                      std::initializer_list<NamedTensor> inputs) const {
  for (const NamedTensor& result : results) {
    for (const NamedTensor& input : inputs) {
      apart(result.name, result.view, input.name, input.view);
    }
    for (const NamedTensor* earlier = results.begin(); earlier != &result; ++earlier) {
      apart(result.name, result.view, earlier->name, earlier->view);
    }
  }
}

void Check::same_or_apart(std::string_view name, const TensorView& view,
                          std::string_view other_name, const TensorView& other) const {
  const bool in_place = view.data() == other.data() && view.dtype() == other.dtype() &&
                        view.shape() == other.shape() && view.strides() == other.strides();
  if (!in_place) apart(name, view, other_name, other);
}

void Check::Argument::refuse(std::string_view expected, std::string_view got) const {
  check_.refuse(name_, expected, got);
}

const Check::Argument& Check::Argument::dtype(DType expected) const {
  if (view_.dtype() != expected) {
    refuse(fmt::format("dtype {}", to_string(expected)), to_string(view_.dtype()));
  }
  return *this;
}

const Check::Argument& Check::Argument::floating() const {
  if (!is_float(view_.dtype())) refuse("dtype f32, f16 or bf16", to_string(view_.dtype()));
  return *this;
}

const Check::Argument& Check::Argument::fp8() const {
  if (!is_fp8(view_.dtype())) refuse("dtype e4m3 or e5m2", to_string(view_.dtype()));
  return *this;
}

const Check::Argument& Check::Argument::rank(int expected) const {
  if (view_.rank() != expected) {
    refuse(fmt::format("{} axes", expected), "shape " + to_string(view_.shape()));
  }
  return *this;
}

const Check::Argument& Check::Argument::shape(const Shape& expected) const {
  if (view_.shape() != expected) refuse("shape " + to_string(expected), to_string(view_.shape()));
  return *this;
}

const Check::Argument& Check::Argument::like(const TensorView& other) const {
  return dtype(other.dtype()).shape(other.shape());
}

const Check::Argument& Check::Argument::last_axis(std::int64_t expected) const {
  if (view_.rank() == 0 || view_.size(-1) != expected) {
    refuse(fmt::format("shape [..., {}]", expected), to_string(view_.shape()));
  }
  return *this;
}

const Check::Argument& Check::Argument::scalar() const {
  if (view_.elements() != 1) refuse("one element", "shape " + to_string(view_.shape()));
  return *this;
}

const Check::Argument& Check::Argument::contiguous() const {
  if (!view_.is_contiguous()) refuse("a contiguous tensor", layout_of(view_));
  return *this;
}

const Check::Argument& Check::Argument::writable() const {
  if (view_.is_read_only()) refuse("writable memory", "a view of const memory");
  if (overlaps_itself(view_)) refuse("elements that do not overlap", layout_of(view_));
  return *this;
}

Matrix Check::Argument::rows() const {
  const std::int64_t columns = view_.rank() == 0 ? 1 : view_.size(-1);
  Matrix matrix{view_.data(), view_.dtype(), 1, columns, columns};
  const bool empty = view_.elements() == 0;
  if (empty) matrix.data = nullptr;
  if (!empty && columns > 1 && view_.stride(-1) != 1) {
    refuse("a contiguous last axis", layout_of(view_));
  }
  for (int axis = view_.rank() - 2; axis >= 0; --axis) {
    if (!empty && view_.size(axis) > 1) {
      if (matrix.rows == 1) matrix.row_stride = view_.stride(axis);
      if (view_.stride(axis) != matrix.rows * matrix.row_stride || matrix.row_stride < columns) {
        refuse("evenly spaced rows that do not overlap", layout_of(view_));
      }
    }
    matrix.rows *= view_.size(axis);
  }
  return matrix;
}

}  // namespace amaxis
