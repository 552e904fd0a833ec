// Attention over an FP8 cache must equal the reference's over the dequantized cache.
#include <fmt/core.h>

#include <functional>

#include "amaxis/attention/kernel_choice.h"
#include "amaxis/core/graph.h"
#include "attention/paged_problem.h"

namespace amaxis::test {
namespace {

// Codes and scales that no query sees are NaN.
struct Fp8Problem : PagedProblem {
  /// About how large the values of a row of `input` are. 0 gives zero codes and a scale of 1.
  using Magnitude = std::function<float(Input input, std::int64_t row)>;

  Fp8Problem(
      Context& context, const HostBatch& batch, PagedHeads heads, DType type,
      const PagedOptions& chosen = {},
      const Magnitude& magnitude = [](Input, std::int64_t) { return 1.0f; })
      : PagedProblem(context, batch, heads, type, chosen) {
    const Input second = is_mla() ? kKPos : kV;
    Tensor k_codes = quantize(kK, magnitude, k_scales);
    Tensor second_codes = quantize(second, magnitude, second_scales);
    solve();
    inputs[kK] = std::move(k_codes);
    inputs[second] = std::move(second_codes);
    options.cache_scales = {k_scales, second_scales};
  }

  // Returns an input's codes, and leaves their values in its place.
  Tensor quantize(Input input, const Magnitude& magnitude, Tensor& scales) {
    constexpr float kCodeDeviation = 64.0f;
    const Shape shape = inputs[input].shape();
    const std::int64_t width = shape[3];
    std::vector<float> values = to_floats(ctx, inputs[input]);
    std::vector<float> factors = random_values(std::ssize(values) / width, 10 + input, 0.3f);
    for (std::int64_t row = 0; row < std::ssize(factors); ++row) {
      const float size = magnitude(input, row);
      factors[row] = size == 0.0f ? 1.0f : std::exp(factors[row]) * size / kCodeDeviation;
      if (std::isnan(values[row * width])) factors[row] = NAN;
      for (float& value : std::span(&values[row * width], width)) {
        value *= size == 0.0f ? 0.0f : kCodeDeviation;
      }
    }
    Tensor codes = from_floats(ctx, values, DType::e4m3, shape);
    scales = from_floats(ctx, factors, DType::f32, {shape[0], shape[1], shape[2]});
    values = to_floats(ctx, codes);
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      values[i] *= factors[i / width];
    }
    inputs[input] = from_floats(ctx, values, DType::f32, shape);
    return codes;
  }

  Tensor k_scales;
  Tensor second_scales;
};

class Fp8Attention : public DeviceTest {
 protected:
  using enum DType;
  using Input = PagedProblem::Input;

  // A prompt, a chunk after a shared prefix, decoding, no history, and no queries.
  static HostBatch mixed_batch(int page_size) {
    return make_batch(page_size, {{13, 13}, {37, 3, 13 / page_size}, {0, 2}, {70, 1}, {5, 0}});
  }

  void expect_forward(const Fp8Problem& problem) {
    cast(ctx(), poisoned(problem.dtype, problem.out.shape()), problem.out);
    problem.forward();
    const double tolerance = paged_tolerance(problem.dtype);
    EXPECT_TRUE(is_close(floats(problem.out), flat(problem.expected.out), tolerance));
    std::vector<float> lse = floats(problem.lse);
    reference::Matrix expected = problem.expected.lse;
    for (std::int64_t row = 0; row < expected.rows(); ++row) {
      if (lse[row] == -INFINITY && expected(row) == -INFINITY) expected(row) = lse[row] = 0.0f;
    }
    EXPECT_TRUE(is_close(lse, flat(expected), paged_tolerance(f32)));
  }

  void expect_both_passes(const HostBatch& batch, PagedHeads sizes, DType dtype,
                          const PagedOptions& options = {}) {
    SCOPED_TRACE(
        fmt::format("{}, heads of {} + {}", to_string(dtype), sizes.size, sizes.positional));
    Fp8Problem problem(ctx(), batch, sizes, dtype, options);
    expect_forward(problem);
    problem.find_gradients(f32, ~0u, NAN, problem.statistics);
    const double tolerance = paged_tolerance(dtype);
    for (int i = 0; i < PagedProblem::kInputs; ++i) {
      if (!problem.gradients[i]) continue;
      EXPECT_TRUE(
          is_close(floats(problem.gradients[i]), flat(problem.expected_gradients[i]), tolerance))
          << "gradient " << i;
    }
    const reference::Matrix deltas = problem.expected.statistics.col(2);
    EXPECT_TRUE(is_close(floats(problem.statistics.select(2, 2)), flat(deltas), tolerance));
  }
};
AMAXIS_ON_EVERY_DEVICE(Fp8Attention);

TEST_P(Fp8Attention, MixedBatchesMatchTheReference) {
  expect_both_passes(mixed_batch(16), {4, 2, 64, 64}, bf16);
  expect_both_passes(mixed_batch(7), {2, 1, 48, 16}, f16, {.causal = false, .splits = 3});
  expect_both_passes(mixed_batch(1), {2, 2, 5, 3}, f32);
  expect_both_passes(mixed_batch(3), {3, 1, 33, 17}, bf16, {.scale = -0.2f, .splits = 2});
  expect_both_passes(mixed_batch(100), {2, 1, 20, 20, 6}, f32, {.splits = 2});
  expect_both_passes(make_batch(4, {{9, 5}, {7, 1, 1}}), {2, 1, 32, 32, 16}, bf16);
  expect_both_passes(make_batch(2, {{5, 3}, {3, 1, 1}}), {3, 1, 1024, 1024}, f16);
}

TEST_P(Fp8Attention, DecodingReadsTheCodesWhereTheyLie) {
  const int length = GetParam() == "cuda" ? 101 : 391;
  std::string kernels;
  for (const PagedHeads sizes : {PagedHeads{2, 2, 64, 64},
                                 {8, 2, 128, 128},
                                 {7, 1, 96, 32},
                                 {2, 1, 192, 128},
                                 {3, 1, 256, 256},
                                 {5, 1, 512, 512, 64}}) {
    for (const DType dtype : {f16, bf16}) {
      SCOPED_TRACE(fmt::format("{}, heads of {}", to_string(dtype), sizes.size));
      const Fp8Problem problem(ctx(), make_batch(16, {{length, 1}, {19, 1, 1}}), sizes, dtype);
      ctx().observe_kernels([&](std::string_view name) { kernels += fmt::format("{} ", name); });
      expect_forward(problem);
      ctx().observe_kernels({});
    }
  }
  EXPECT_EQ(kernels.find("dequantize"), std::string::npos) << kernels;
}

TEST_P(Fp8Attention, TakesAWindowACapAndSinks) {
  const Tensor sinks = tensor({2.0f, -1.0f}, f32, {2});
  const PagedOptions options{.splits = 2,
                             .scores = {.window = 20, .softcap = 1.5f, .sinks = sinks}};
  expect_both_passes(mixed_batch(4), {2, 1, 32, 32}, bf16, options);
  expect_both_passes(mixed_batch(5), {2, 1, 7, 7, 3}, f32, options);
  expect_both_passes(make_batch(1, {{90, 3, 0, true}}), {2, 1, 32, 32}, f16,
                     {.scores = {.window = 5}});
  expect_forward(Fp8Problem(ctx(), make_batch(4, {{50, 2}}), {2, 1, 64, 64, 32}, f16,
                            {.scores = options.scores}));
}

TEST_P(Fp8Attention, EverySplitCountWorks) {
  Fp8Problem problem(ctx(), make_batch(16, {{0, 1}, {1, 1}, {257, 1}}), {1, 1, 32, 32}, bf16);
  for (int splits = 0; splits <= 32; ++splits) {
    SCOPED_TRACE(splits);
    problem.options.splits = splits;
    expect_forward(problem);
  }
}

// Rows of zeros have a scale of 1, which must not set the precision of the others' weights.
TEST_P(Fp8Attention, ValuesKeepTheirPrecisionAtAnyScale) {
  const HostBatch batch = make_batch(8, {{100, 1}, {40, 9}});
  for (const auto& [dtype, size] :
       {std::pair{f16, 2e-3f}, {f16, 5e3f}, {bf16, 1e-25f}, {bf16, 1e30f}}) {
    SCOPED_TRACE(size);
    const auto magnitude = [size = size](Input input, std::int64_t row) {
      if (row % 5 == 0) return 0.0f;
      return input == Input::kV ? size / static_cast<float>(1 + row % 3 * 30) : 1.0f;
    };
    expect_forward(Fp8Problem(ctx(), batch, {1, 1, 32, 32}, dtype, {}, magnitude));
  }
}

// These limits are missed if scaled keys are rounded to BF16, or if backward uses the rounded
// `out`.
TEST_P(Fp8Attention, LargeScoresKeepTheirPrecision) {
  expect_both_passes(mixed_batch(8), {2, 1, 32, 32}, bf16, {.scale = 2.0f});
}

TEST_P(Fp8Attention, ANanCodeOrScaleReachesItsOwnRowsOnly) {
  const HostBatch batch = make_batch(16, {{40, 1}, {20, 1}});
  const Tensor nan_code = tensor({NAN}, e4m3, {1});
  const Tensor nan_scale = tensor({NAN}, f32, {1});
  for (const DType dtype : {f16, bf16}) {
    for (int spoiled = 0; spoiled < 4; ++spoiled) {
      const Fp8Problem problem(ctx(), batch, {1, 1, 32, 32}, dtype, {.splits = 2});
      const TensorView tensors[] = {problem.inputs[Input::kK], problem.inputs[Input::kV],
                                    problem.k_scales, problem.second_scales};
      const TensorView slot = tensors[spoiled].select(0, batch.page_table[1]).select(0, 3);
      copy(ctx(), spoiled < 2 ? nan_code : nan_scale,
           slot.reshape({slot.elements()}).slice(0, 0, 1));
      problem.forward();
      const std::vector<float> out = floats(problem.out);
      for (std::size_t query = 0; query < 2; ++query) {
        EXPECT_EQ(std::isnan(out[32 * query]), batch.query_sequence[query] == 0) << spoiled;
      }
    }
  }
}

// With one key, the output is its value and the log-sum-exp its score. Each head starts at another
// code, and the width has whole pairs of vectors, a single one and a part of one on some target.
TEST_P(Fp8Attention, DecodingWidensEveryCodeExactly) {
  constexpr int kCodes = 256;
  constexpr int kWidth = 59;
  constexpr float kScale = 0.25f;
  std::vector<std::uint8_t> k_codes(kCodes * kWidth, 0);
  std::vector<std::uint8_t> v_codes(k_codes.size());
  for (int i = 0; i < kCodes * kWidth; ++i) {
    const int head = i / kWidth;
    if (i % kWidth == head % kWidth) k_codes[i] = static_cast<std::uint8_t>(head);
    v_codes[i] = static_cast<std::uint8_t>(head + i % kWidth);
  }
  const auto cache_of = [&](std::vector<std::uint8_t>& codes) {
    Tensor cache(ctx(), e4m3, {1, 1, kCodes, kWidth});
    copy(ctx(), TensorView(codes.data(), e4m3, Device::cpu(), cache.shape()), cache);
    return cache;
  };
  const auto value_of = [](int code) {
    const int exponent = code >> 3 & 15;
    const auto significand = static_cast<float>((exponent > 0 ? 8 : 0) + (code & 7));
    const float magnitude = std::ldexp(significand, std::max(exponent, 1) - 10);
    return (code & 127) == 127 ? NAN : (code < 128 ? kScale : -kScale) * magnitude;
  };
  const Tensor k = cache_of(k_codes);
  const Tensor v = cache_of(v_codes);
  const Tensor scales = tensor(std::vector<float>(kCodes, kScale), f32, {1, 1, kCodes});
  const Tensor q = tensor(std::vector<float>(k_codes.size(), 1.0f), f32, {1, kCodes, kWidth});
  const Tensor out = poisoned(f32, q.shape());
  const Tensor lse = poisoned(f32, {1, kCodes});
  const PagedPlan plan(ctx(), HostBatch{1, 1, {0}, 1, {1}, {0}, {0}});
  paged_attention(ctx(), plan, {q, k, v}, {out, lse},
                  {.scale = 1.0f, .cache_scales = {scales, scales}});

  const std::vector<float> scores = floats(lse);
  const std::vector<float> values = floats(out);
  for (int head = 0; head < kCodes; ++head) {
    const float score = value_of(head);
    ASSERT_EQ(std::isnan(scores[head]), std::isnan(score)) << head;
    if (std::isnan(score)) continue;
    EXPECT_NEAR(scores[head], score, 1e-6f * std::abs(score)) << head;
    for (int i = head * kWidth; i < (head + 1) * kWidth; ++i) {
      const float value = value_of(v_codes[i]);
      ASSERT_TRUE(std::isnan(value) ? std::isnan(values[i]) : values[i] == value) << i;
    }
  }
}

TEST_P(Fp8Attention, NothingToSeeGivesZeros) {
  const HostBatch no_pages{0, 4, {}, 0, {0}, {0, 0}, {0, 5}};
  for (const HostBatch& batch : {make_batch(4, {}), make_batch(4, {{0, 9}}), no_pages}) {
    for (const DType dtype : {f32, bf16}) {
      const std::vector<float> all = Fp8Problem(ctx(), batch, {2, 1, 16, 16}, dtype).all_results();
      EXPECT_EQ(all, std::vector<float>(all.size(), 0.0f));
    }
  }
}

TEST_P(Fp8Attention, TakesSlicesAtAnyAddressWithAnyThreadCount) {
  const PagedPlan plan(ctx(), make_batch(4, {{21, 1}, {6, 5}}));
  const Tensor q = random(bf16, {6, 6, 32}, 1);
  const Tensor codes = random(e4m3, {10, 4, 3, 48}, 2);
  const Tensor scales = random(f32, {2, 3, 10, 4}, 3);
  const auto by_slot = [&](int i) { return scales.select(0, i).transpose(0, 1).transpose(1, 2); };
  for (const int first : {16, 1}) {
    const TensorView own = codes.slice(3, first, first + 32);
    const auto output = [&](Context& on, const TensorView& cache, const KeyValue& cache_scales) {
      const Tensor out(on, bf16, q.shape());
      paged_attention(on, plan, {q, cache, cache}, {out}, {.cache_scales = cache_scales});
      return to_floats(on, out);
    };
    const std::vector<float> compact = output(
        ctx(), tensor(floats(own), e4m3, own.shape()),
        {tensor(floats(by_slot(0)), f32, {10, 4, 3}), tensor(floats(by_slot(1)), f32, {10, 4, 3})});
    const std::vector<float> sliced =
        output(*make_context({.threads = 1}), own, {by_slot(0), by_slot(1)});
    EXPECT_TRUE(is_close(sliced, compact, paged_tolerance(bf16)));
    EXPECT_EQ(output(*make_context({.threads = 5}), own, {by_slot(0), by_slot(1)}), sliced);
  }
}

TEST_P(Fp8Attention, AGraphFollowsThePlan) {
  const auto batch_of = [](int first, int second) {
    HostBatch batch = make_batch(/*page_size=*/8, {{first, 1}, {second, 1}}, /*seed=*/first);
    batch.pages = 10;
    return batch;
  };
  const Tensor k = random(e4m3, {10, 8, 1, 16}, 1);
  const Tensor v = random(e4m3, k.shape(), 2);
  const Tensor scales = random(f32, {2, 10, 8, 1}, 3);
  const Fp8Cache cache({k, v}, {scales.select(0, 0), scales.select(0, 1)});
  for (const DType dtype : {f32, bf16}) {
    PagedPlan plan(ctx(), batch_of(17, 1));
    const Tensor q = random(dtype, {2, 1, 16}, 4);
    const Tensor out(ctx(), dtype, q.shape());
    const auto work = [&] {
      paged_append(ctx(), plan, {q, q}, cache);
      paged_attention(ctx(), plan, {q, k, v}, {out}, {.splits = 2, .cache_scales = cache.scales});
    };
    Graph graph(ctx(), work);
    plan.update(ctx(), batch_of(32, 29));
    graph.replay(ctx());
    const std::vector<float> replayed = floats(out);
    work();
    EXPECT_EQ(replayed, floats(out));
  }
}

TEST_P(Fp8Attention, SaysWhyACallMissesTheTensorCores) {
  if (GetParam() != "cuda") return;
  const auto choice = [&](int size, bool backward) {
    const Fp8Problem problem(ctx(), make_batch(4, {{20, 20}}), {1, 1, size, size}, bf16);
    return paged_attention_kernels(ctx(), problem.plan, problem.gqa_inputs(), problem.options,
                                   {.backward = backward});
  };
  EXPECT_EQ(choice(64, false).family, "mma");
  EXPECT_EQ(choice(24, false).passed_over.back().reason,
            "a size, stride or address of codes is no multiple of 16");
  EXPECT_EQ(choice(64, true).passed_over.back().reason,
            "backward dequantizes an FP8 cache to FP32");
}

TEST_P(Fp8Attention, TheQueryNamesTheFamilyThatRuns) {
  const auto family_running = [&](const std::function<void()>& call) {
    std::string family = "cpu";
    ctx().observe_kernels([&](std::string_view name) {
      for (const char* suffix : {"hopper", "mma", "general"}) {
        if (name.starts_with("attention") && name.ends_with(suffix)) family = suffix;
      }
    });
    call();
    ctx().observe_kernels({});
    return family;
  };
  const std::pair<PagedHeads, DType> calls[] = {
      {{1, 1, 64, 64}, bf16},  {{1, 1, 64, 64}, f32},     {{1, 1, 24, 24}, f16},
      {{1, 1, 272, 272}, f16}, {{2, 1, 32, 32, 16}, f16}, {{2, 1, 32, 32, 8}, bf16}};
  for (const auto& [sizes, dtype] : calls) {
    SCOPED_TRACE(
        fmt::format("{}, heads of {} + {}", to_string(dtype), sizes.size, sizes.positional));
    Fp8Problem problem(ctx(), make_batch(4, {{20, 20}}), sizes, dtype);
    const auto family_named = [&](const KernelQuery& query) {
      const PagedOptions& options = problem.options;
      return problem.is_mla()
                 ? paged_mla_kernels(ctx(), problem.plan, problem.mla_inputs(), options, query)
                       .family
                 : paged_attention_kernels(ctx(), problem.plan, problem.gqa_inputs(), options,
                                           query)
                       .family;
    };
    EXPECT_EQ(family_running([&] { problem.forward(); }), family_named({}));
    EXPECT_EQ(family_running([&] { problem.find_gradients(f32); }),
              family_named({.backward = true}));
  }
}

TEST_P(Fp8Attention, RefusesMissingAndSuperfluousScales) {
  const HostBatch batch = make_batch(4, {{5, 1}});
  Fp8Problem problem(ctx(), batch, {2, 1, 8, 8}, bf16);
  const KeyValue scales = problem.options.cache_scales;
  const auto forward_with = [&](const KeyValue& other) {
    problem.options.cache_scales = other;
    problem.forward();
  };
  EXPECT_REFUSED(forward_with({}), "cache_scales.k", "k_cache", "none");
  EXPECT_REFUSED(forward_with({scales.k, {}}), "cache_scales.v", "v_cache", "none");
  EXPECT_REFUSED(forward_with({scales.k, scales.v.slice(1, 0, 2)}), "cache_scales.v", "[4, 4, 1]");
  EXPECT_REFUSED(forward_with({poisoned(bf16, scales.k.shape()), scales.v}), "cache_scales.k",
                 "f32");

  PagedProblem wide(ctx(), batch, {2, 1, 8, 8}, bf16, {.cache_scales = scales});
  EXPECT_REFUSED(wide.forward(), "cache_scales.k", "none, as k_cache is not e4m3");
  problem.inputs[Input::kV] = std::move(wide.inputs[Input::kV]);
  EXPECT_REFUSED(forward_with(scales), "v_cache", "e4m3", "bf16");

  Fp8Problem mla(ctx(), batch, {2, 1, 8, 8, 4}, bf16);
  mla.options.cache_scales.v = {};
  EXPECT_REFUSED(mla.find_gradients(f32), "cache_scales.v", "k_pos");
}

}  // namespace
}  // namespace amaxis::test
