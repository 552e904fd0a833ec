#include "bench/benchmark.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <random>
#include <string>

#include "amaxis/core/copy.h"
#include "amaxis/core/error.h"

namespace amaxis::tools {
namespace {

// bench/peers.py times the peers in the same way.
constexpr int kWarmUpSamples = 3;
constexpr int kSamples = 15;
constexpr double kGpuSampleMs = 20;  // long enough that one launch and one wait do not count

// Larger tensors repeat a block of this many values. It is prime, so their rows still differ.
constexpr std::int64_t kRandomBlock = 1'048'573;

double ms_per_call(Context& ctx, std::int64_t calls, const std::function<void()>& call) {
  ctx.synchronize();
  const auto start = std::chrono::steady_clock::now();
  for (std::int64_t i = 0; i < calls; ++i) {
    call();
  }
  ctx.synchronize();
  const std::chrono::duration<double, std::milli> elapsed =
      std::chrono::steady_clock::now() - start;
  return elapsed.count() / static_cast<double>(calls);
}

}  // namespace

std::int64_t Bench::size(std::string_view dimension) const {
  for (const Dimension& sizes : benchmark_.dimensions) {
    if (sizes.name != dimension) continue;
    if (small_) return sizes.small;
    return ctx_.device().is_cuda() ? sizes.gpu : sizes.cpu;
  }
  throw Error(std::string(benchmark_.name) + " has no dimension " + std::string(dimension));
}

Tensor Bench::random(DType dtype, const Shape& shape) {
  std::mt19937 engine(seed_++);
  std::normal_distribution<float> normal;
  std::vector<float> values(std::min(shape.elements(), kRandomBlock));
  std::generate(values.begin(), values.end(), [&] { return normal(engine); });
  const Tensor block = from_floats(ctx_, values, dtype, {std::ssize(values)});

  Tensor tensor(ctx_, dtype, shape);
  const TensorView flat = tensor.reshape({shape.elements()});
  for (std::int64_t begin = 0; begin < flat.size(0); begin += kRandomBlock) {
    const std::int64_t count = std::min(kRandomBlock, flat.size(0) - begin);
    copy(ctx_, block.slice(0, 0, count), flat.slice(0, begin, begin + count));
  }
  return tensor;
}

void Bench::measure(const Work& work, const std::function<void()>& call) {
  const bool batched = ctx_.device().is_cuda() && !small_;
  std::int64_t calls = 1;
  for (int i = 0; i < (small_ ? 1 : kWarmUpSamples); ++i) {
    const double ms = ms_per_call(ctx_, calls, call);
    if (batched) calls = static_cast<std::int64_t>(std::ceil(kGpuSampleMs / ms));
  }

  std::vector<double> samples(small_ ? 3 : kSamples);
  std::generate(samples.begin(), samples.end(), [&] { return ms_per_call(ctx_, calls, call); });
  std::sort(samples.begin(), samples.end());
  measurement_ = {.median_ms = samples[samples.size() / 2], .min_ms = samples[0], .work = work};
}

}  // namespace amaxis::tools
