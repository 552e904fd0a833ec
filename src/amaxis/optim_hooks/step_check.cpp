#include "amaxis/optim_hooks/step_check.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <ranges>

#include "amaxis/core/copy.h"
#include "amaxis/core/internal/check.h"
#include "amaxis/core/internal/dispatch.h"
#include "amaxis/optim_hooks/internal/step_check_job.h"

namespace amaxis {
namespace {

/// "gradients[7]", without allocating.
class GradientName {
 public:
  explicit GradientName(std::size_t index)
      : size_(fmt::format_to_n(text_, sizeof text_, "gradients[{}]", index).size) {}
  operator std::string_view() const { return {text_, size_}; }

 private:
  char text_[32];
  std::size_t size_;
};

// Of two contiguous tensors that overlap, one starts inside the other.
void check_apart(const Check& check, std::span<const TensorView> gradients, std::size_t index) {
  const auto begin = reinterpret_cast<std::uintptr_t>(gradients[index].data());
  const auto bytes = static_cast<std::uintptr_t>(gradients[index].bytes());
  for (std::size_t other = 0; other < gradients.size(); ++other) {
    const auto start = reinterpret_cast<std::uintptr_t>(gradients[other].data());
    if (other != index && start >= begin && start - begin < bytes) {
      check.apart(GradientName(other), gradients[other], GradientName(index), gradients[index]);
    }
  }
}

bool is_among(std::span<const TensorView> tensors, const TensorView& tensor) {
  return std::ranges::any_of(tensors, [&](const TensorView& other) {
    return other.data() == tensor.data() && other.bytes() == tensor.bytes();
  });
}

void check_arguments(const Check& check, std::span<const TensorView> gradients,
                     const StepCheckOptions& options) {
  if (std::isnan(options.clip) || options.clip < 0) {
    check.refuse("clip", "a number of 0 or more", fmt::format("{}", options.clip));
  }
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    check.input(GradientName(i), gradients[i]).floating().contiguous();
    if (!options.apply) continue;
    check.output(GradientName(i), gradients[i]);
    check_apart(check, gradients, i);
  }
  for (const TensorView& gradient : options.counted_elsewhere) {
    if (is_among(gradients, gradient)) continue;
    check.refuse("counted_elsewhere", "some of the gradients", "a tensor that is not among them");
  }
}

template <typename Body>
void for_each_batch(std::ranges::range auto&& gradients, const Body& body) {
  GradientBatch batch{};
  for (const TensorView& gradient : gradients) {
    if (gradient.elements() == 0) continue;
    ChunkedTensor& tensor = batch.tensors[batch.count++];
    tensor = {gradient.data(), gradient.dtype(), gradient.elements(), batch.chunks};
    batch.chunks = tensor.end_chunk();
    if (batch.count == GradientBatch::kCapacity) {
      body(batch);
      batch = {};
    }
  }
  if (batch.count > 0) body(batch);
}

}  // namespace

StepCheck::StepCheck(Context& ctx, std::span<const TensorView> gradients,
                     const StepCheckOptions& options) {
  check_arguments(Check(ctx, "StepCheck"), gradients, options);
  std::int64_t chunks = 0;
  for (const TensorView& gradient : gradients) {
    chunks += ceil_div(gradient.elements(), kChunkElements);
  }
  values_ = Tensor(ctx, DType::f32, {3});
  const Tensor to_apply = options.apply ? Tensor(ctx, DType::f32, {3}) : Tensor();
  const Tensor sums(ctx, DType::u8, {chunks, sizeof(double)});

  auto* next_sum = sums.data<double>();
  const auto sum_squares_of = [&](bool elsewhere) {
    const auto chosen = [&](const TensorView& gradient) {
      return (options.group && is_among(options.counted_elsewhere, gradient)) == elsewhere;
    };
    for_each_batch(gradients | std::views::filter(chosen), [&](const GradientBatch& batch) {
      AMAXIS_DISPATCH(ctx, sum_squares, batch, next_sum);
      next_sum += batch.chunks;
    });
    return next_sum - sums.data<double>();
  };
  const std::int64_t own_chunks = sum_squares_of(/*elsewhere=*/false);
  sum_squares_of(/*elsewhere=*/true);

  const Tensor of_ranks =
      options.group ? Tensor(ctx, DType::f32, {sizeof(WideSum) / sizeof(float)}) : Tensor();
  const DecideJob job{sums.data<double>(),
                      chunks,
                      options.clip,
                      values_.data<Verdict>(),
                      to_apply.data<Verdict>(),
                      of_ranks.data<WideSum>(),
                      own_chunks};
  if (options.group) {
    AMAXIS_DISPATCH(ctx, share_sums, job);
    options.group.all_reduce(ctx, of_ranks, Reduction::sum);
  }
  AMAXIS_DISPATCH(ctx, decide_step, job);
  if (!options.apply) return;
  for_each_batch(gradients, [&](const GradientBatch& batch) {
    AMAXIS_DISPATCH(ctx, apply_verdict, batch, job.to_apply);
  });
}

StepCheck::Values StepCheck::read(Context& ctx) const {
  Check(ctx, "StepCheck::read").input("the check", values_);
  float values[3];
  copy(ctx, values_, TensorView(values, DType::f32, Device::cpu(), {3}));
  return {.norm = values[0], .factor = values[1], .skip = values[2] != 0};
}

}  // namespace amaxis
