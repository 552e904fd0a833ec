#include "amaxis/core/internal/head_arguments.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "amaxis/core/internal/plan_watch.h"

namespace amaxis {
namespace {

// The stride of an axis with one index means nothing, and must not spoil the alignment.
std::int64_t used_stride(const TensorView& view, int axis) {
  return view.size(axis) > 1 ? view.stride(axis) : 0;
}

Shape with_one_appended(const Shape& shape) {
  std::array<std::int64_t, Shape::kMaxRank + 1> sizes{};
  *std::copy(shape.begin(), shape.end(), sizes.begin()) = 1;
  return Shape(std::span(sizes).first(shape.rank() + 1));
}

Heads check_last_axis(const Check& check, std::string_view name, const TensorView& view) {
  if (view.elements() > 0 && view.size(-1) > 1 && view.stride(-1) != 1) {
    check.refuse(name, "a contiguous last axis", "strides " + to_string(view.strides()));
  }
  return heads_of(view);
}

}  // namespace

Heads heads_of(const TensorView& view) {
  if (!view) return {};
  return {.data = view.elements() > 0 ? view.data() : nullptr,
          .outer_stride = view.rank() == 4 ? used_stride(view, 0) : 0,
          .token_stride = used_stride(view, -3),
          .head_stride = used_stride(view, -2),
          .width = static_cast<int>(view.size(-1)),
          .dtype = view.dtype()};
}

TensorView with_unit_axis(const TensorView& view) {
  if (!view) return {};
  return {view.data(), view.dtype(), view.device(), with_one_appended(view.shape()),
          with_one_appended(view.strides())};
}

Heads check_heads(const Check& check, std::string_view name, const TensorView& view, int rank,
                  int max_width) {
  constexpr std::int64_t kMaxHeads = 1 << 16;
  check.input(name, view).floating().rank(rank);
  if (view.size(-1) < 1 || view.size(-1) > max_width) {
    check.refuse(name, fmt::format("a head size of 1 to {}", max_width),
                 "shape " + to_string(view.shape()));
  }
  if (view.size(-2) < 1 || view.size(-2) > kMaxHeads) {
    check.refuse(name, fmt::format("1 to {} heads", kMaxHeads), "shape " + to_string(view.shape()));
  }
  return check_last_axis(check, name, view);
}

Heads check_heads_like(const Check& check, std::string_view name, const TensorView& view,
                       DType dtype, const Shape& shape) {
  check.input(name, view).dtype(dtype).shape(shape);
  return check_last_axis(check, name, view);
}

Heads check_heads_result(const Check& check, std::string_view name, const TensorView& view,
                         DType dtype, const Shape& shape) {
  check.output(name, view);
  return check_heads_like(check, name, view, dtype, shape);
}

Heads check_heads_gradient(const Check& check, std::string_view name, const Output& output,
                           const Shape& shape) {
  if (!output) return {};
  check.output(name, output.tensor).floating().shape(shape);
  Heads heads = check_last_axis(check, name, output.tensor);
  heads.accumulate = output.accumulates;
  return heads;
}

Sequences check_plan(const Check& check, std::string_view name, const SequencePlan& plan,
                     std::string_view tensor_name, std::int64_t tokens) {
  check.input(name, plan.device_offsets());
  if (plan.tokens() != tokens) {
    check.refuse(name, fmt::format("offsets that end at the {} tokens of {}", tokens, tensor_name),
                 fmt::format("{} tokens", plan.tokens()));
  }
  if (plan.longest() > kMaxSequenceRows) {
    check.refuse(name, "sequences of at most 2^30 tokens", fmt::format("{}", plan.longest()));
  }
  PlanWatch::note_use(check.context(), plan);
  return {plan.device_offsets().data<std::int64_t>(), plan.capacity(), tokens, plan.longest()};
}

Sequences check_batch(const Check& check, std::string_view name, const TensorView& view) {
  if (view.size(1) > kMaxSequenceRows)
    check.refuse(name, "sequences of at most 2^30 tokens", std::to_string(view.size(1)));
  return {nullptr, view.size(0), view.size(0) * view.size(1), view.size(1)};
}

Heads check_per_head(const Check& check, std::string_view name, const TensorView& view,
                     const Shape& rows) {
  check.input(name, view).dtype(DType::f32).shape(Shape(std::span(rows.begin(), rows.end() - 1)));
  return heads_of(with_unit_axis(view));
}

float check_scale(const Check& check, std::optional<float> scale, std::int64_t width) {
  if (!scale) return static_cast<float>(1 / std::sqrt(static_cast<double>(width)));
  if (!std::isfinite(*scale)) check.refuse("scale", "a finite number", fmt::format("{}", *scale));
  return *scale;
}

}  // namespace amaxis
