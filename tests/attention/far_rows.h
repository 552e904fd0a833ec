#pragma once

// Tensors whose three batch entries or tokens lie 2^30 elements apart. Only a slot at the start of
// each is touched.

#include <gtest/gtest.h>

#include <array>

#include "amaxis/attention/attention.h"
#include "amaxis/core/copy.h"
#include "support/values.h"

namespace amaxis::test {

constexpr std::int64_t kFarStride = std::int64_t{1} << 30;  // in 16-bit elements
constexpr std::int64_t kFarSlotBytes = 1 << 16;
constexpr std::int64_t kFarRowsBytes = 2 * kFarStride * 2 + kFarSlotBytes;

/// The output and gradients for [3, 70, 1, width] if `far_axis` is 0, or else [2, 3, 1, width].
/// That axis has the given stride.
inline std::vector<float> attend_spread_rows(Context& ctx, void* memory, int far_axis,
                                             std::int64_t stride, std::int64_t width) {
  const Shape shape = far_axis == 0 ? Shape{3, 70, 1, width} : Shape{2, 3, 1, width};
  const Shape strides = Shape{width, width, width, 1}.with(far_axis, stride);
  const std::int64_t slice = shape.elements() / 3;
  std::array<TensorView, 8> views;
  for (int i = 0; i < 8; ++i) {
    views[i] = {static_cast<std::uint16_t*>(memory) + i * slice, DType::bf16, ctx.device(), shape,
                strides};
  }
  const auto& [q, k, v, dout, out, dq, dk, dv] = views;
  const Tensor staged(ctx, DType::f32, q.select(far_axis, 0).shape());
  for (int i = 0; i < 4 * 3; ++i) {
    cast(ctx, from_floats(ctx, random_values(slice, i), DType::f32, staged.shape()),
         views[i / 3].select(far_axis, i % 3));
  }
  const Tensor lse(ctx, DType::f32, {shape[0], shape[1], 1});
  std::vector<float> results;
  attention(ctx, {q, k, v}, {out, lse});
  for (const bool deterministic : {false, true}) {  // with one key tile, both give fixed bits
    attention_backward(ctx, {q, k, v}, {out, lse}, dout, {dq, dk, dv},
                       {.deterministic = deterministic});
    for (int i = 4 * 3; i < 8 * 3; ++i) {
      cast(ctx, views[i / 3].select(far_axis, i % 3), staged);
      const std::vector<float> values = to_floats(ctx, staged);
      results.insert(results.end(), values.begin(), values.end());
    }
  }
  return results;
}

/// `memory` has `kFarRowsBytes`. On a GPU a head size of 8 takes tensor cores, and 5 does not.
inline void expect_far_rows_match_compact_ones(Context& ctx, void* memory) {
  const Tensor compact(ctx, DType::u8, {3 * kFarSlotBytes});
  for (const int axis : {0, 1}) {
    for (const std::int64_t width : {8, 5}) {
      EXPECT_TRUE(is_close(attend_spread_rows(ctx, memory, axis, kFarStride, width),
                           attend_spread_rows(ctx, compact.data(), axis, kFarSlotBytes / 2, width),
                           0.0))
          << "axis " << axis << ", head size " << width;
    }
  }
}

}  // namespace amaxis::test
