// Dense attention against its reference. The emulator is slow, so CUDA gets fewer, smaller calls.
#include <algorithm>
#include <cmath>
#include <random>

#include "attention/dense_call.h"
#include "support/device_test.h"

namespace amaxis::test {
namespace {

using enum DType;
using Names = std::vector<std::string>;

class DenseAttention : public DeviceTest {
 protected:
  bool on_cuda() { return ctx().device().is_cuda(); }

  /// Runs in both backward modes, which on the CPU are one. Returns the kernels of both.
  Names expect_right(const DenseSpec& spec, std::uint32_t seed = 1) {
    DenseCall call(spec, seed);
    Names kernels;
    for (const bool deterministic : {false, true}) {
      call.spec.options.deterministic = deterministic;
      const DenseResults got = call.run(ctx());
      EXPECT_TRUE(call.matches_reference(got));
      kernels.insert(kernels.end(), got.kernels.begin(), got.kernels.end());
      if (!on_cuda() || got.kernels.empty() || got.kernels.back().ends_with("general")) break;
    }
    return kernels;
  }
};

DenseSpec random_spec(std::uint32_t seed, std::int64_t longest) {
  std::mt19937 engine(seed);
  const auto below = [&](std::int64_t end) { return static_cast<std::int64_t>(engine() % end); };
  constexpr std::int64_t kWidths[] = {1, 7, 8, 8, 16, 24, 33, 40, 64, 64, 72};
  DenseSpec spec{.dtype = kFloatTypes[seed % 3], .storage = static_cast<DenseStorage>(seed % 5)};
  const bool packed = spec.storage <= DenseStorage::unaligned;
  const bool fused = spec.storage == DenseStorage::fused_qkv;
  const auto length = [&](const std::vector<std::int64_t>& earlier) {
    if (!packed) return earlier.empty() ? 1 + below(longest) : earlier[0];
    return below(4) == 0 ? below(2) : below(longest);
  };
  for (std::int64_t left = 1 + below(packed ? 4 : 2); left > 0; --left) {
    spec.queries.push_back(length(spec.queries));
    spec.keys.push_back(fused ? spec.queries.back() : length(spec.keys));
  }
  spec.kv_heads = 1 + below(2);
  spec.heads = spec.kv_heads * (1 + below(3));
  spec.width = kWidths[below(std::ssize(kWidths))];
  spec.value_width = fused || below(2) == 0 ? spec.width : kWidths[below(std::ssize(kWidths))];
  spec.options.causal = static_cast<Causal>(below(3));
  if (spec.options.causal != Causal::none && below(2) == 0)
    spec.options.window = below(longest / 2);
  spec.gradient_dtype = below(2) == 0 ? spec.dtype : kFloatTypes[below(3)];
  spec.accumulates = below(3) == 0;
  return spec;
}

TEST_P(DenseAttention, RandomShapes) {
  for (std::uint32_t seed = 0; seed < (on_cuda() ? 15 : 60); ++seed) {
    expect_right(random_spec(seed, on_cuda() ? 40 : 110), seed);
  }
}

// With the emulator as compute capability 8.9 and one other, this reaches every tile shape.
TEST_P(DenseAttention, EveryHeadSizeOverSeveralTiles) {
  const Names expected = {"attention_mma",       "attention_row_terms", "attention_backward_mma",
                          "attention_dq_cast",   "attention_mma",       "attention_row_terms",
                          "attention_dk_dv_mma", "attention_dq_mma"};
  const AttentionOptions causal{.causal = Causal::bottom_right};
  for (const DenseSpec& spec : std::vector<DenseSpec>{
           {.dtype = f16, .queries = {67}, .keys = {200}, .options = causal},
           {.queries = {66}, .keys = {131}, .width = 128, .options = causal},
           {.dtype = f16, .queries = {35}, .keys = {70}, .width = 192, .value_width = 128},
           {.queries = {35}, .keys = {70}, .width = 256, .options = causal},
           {.dtype = f16, .queries = {9}, .width = 104, .value_width = 80},
           {.queries = {9}, .width = 136, .value_width = 8},
           {.dtype = f16, .queries = {9}, .width = 8, .value_width = 200}}) {
    const Names kernels = expect_right(spec);
    if (on_cuda()) {
      EXPECT_EQ(kernels, expected);
    }
  }
}

TEST_P(DenseAttention, FewRowsTakeTheDecodingKernel) {
  for (const std::int64_t width : {64, 128, 192, 256}) {
    const DenseCall call({.dtype = width % 128 == 0 ? bf16 : f16,
                          .queries = {1, 2},
                          .keys = {width == 64 ? 140 : 70, 5},
                          .heads = 4,
                          .width = width,
                          .value_width = width == 192 ? 128 : width,
                          .options = {.causal = Causal::bottom_right},
                          .gradients = ""});
    const DenseResults got = call.run(ctx());
    EXPECT_TRUE(call.matches_reference(got));
    EXPECT_EQ(got.kernels, Names{on_cuda() ? "attention_decode_mma" : "attention_decode"});
  }
}

TEST_P(DenseAttention, WhatTensorCoresCannotTakeRunsInFp32) {
  const Names general = {"attention_general", "attention_row_terms", "attention_dk_dv_general",
                         "attention_dq_general"};
  const auto scaled = [](float scale) { return AttentionOptions{scale, Causal::top_left}; };
  for (const DenseSpec& spec : std::vector<DenseSpec>{
           {.dtype = f32, .queries = {9}, .keys = {35}, .width = 256, .value_width = 255},
           {.queries = {17}, .width = 20},
           {.queries = {17}, .width = 16, .storage = DenseStorage::unaligned},
           {.queries = {17}, .width = 16, .options = scaled(0.0f)},
           {.dtype = f16, .queries = {17}, .width = 16, .options = scaled(-0.3f)}}) {
    const Names kernels = expect_right(spec);
    if (on_cuda()) {
      EXPECT_EQ(kernels, general);
    } else if (spec.dtype != bf16) {
      EXPECT_EQ(kernels, (Names{"attention_fp32_fma", "attention_backward_fp32_fma"}));
    }
  }
}

TEST_P(DenseAttention, AWindowEndsAtTheLastKeyThatTheMaskAllows) {
  const Tensor q = Tensor::zeros(ctx(), DType::f32, {1, 6, 1, 1});
  const Tensor v = tensor({10, 20, 30, 40}, DType::f32, {1, 4, 1, 1});
  const Tensor out = poisoned(DType::f32, q.shape());
  attention(ctx(), {q, v, v}, {out}, {.causal = Causal::top_left, .window = 1});
  EXPECT_EQ(floats(out), (std::vector<float>{10, 15, 25, 35, 35, 35}));
}

TEST_P(DenseAttention, WindowsSkipTilesOnBothSides) {
  const auto windowed = [&](std::int64_t queries, std::int64_t keys, Causal causal,
                            std::int64_t window, DType dtype) {
    expect_right({.dtype = dtype,
                  .queries = {queries},
                  .keys = {keys},
                  .heads = 1,
                  .width = 8,
                  .options = {.causal = causal, .window = window}});
  };
  for (const DType dtype : {bf16, f32}) {
    windowed(20, 170, Causal::bottom_right, 30, dtype);  // no query sees the first keys
    windowed(140, 20, Causal::top_left, 5, dtype);       // the last queries share one window
    windowed(20, 20, Causal::top_left, 0, dtype);
    windowed(20, 20, Causal::top_left, INT64_MAX / 2, dtype);
  }
}

TEST_P(DenseAttention, EachSubsetOfGradients) {
  for (const char* gradients : {"q", "k", "v", "qk", "qv", "kv"}) {
    for (const DType dtype : {bf16, f32}) {
      expect_right({.dtype = dtype, .queries = {9}, .width = 8, .gradients = gradients});
    }
  }
}

TEST_P(DenseAttention, NoQueriesOrNoKeys) {
  for (const DenseStorage storage : {DenseStorage::packed, DenseStorage::batched}) {
    for (const DType dtype : {f16, f32}) {
      for (const auto& [queries, keys] : {std::pair{0, 9}, {9, 0}, {0, 0}}) {
        expect_right({.dtype = dtype,
                      .queries = {queries, queries},
                      .keys = {keys, keys},
                      .width = 8,
                      .storage = storage,
                      .accumulates = dtype == f32});
      }
    }
  }
}

TEST_P(DenseAttention, ForwardNeedsNoLse) {
  const Tensor q = random(bf16, {1, 20, 2, 8}, 1);
  const Tensor alone = poisoned(bf16, q.shape());
  const Tensor beside_lse = poisoned(bf16, q.shape());
  attention(ctx(), {q, q, q}, {alone});
  attention(ctx(), {q, q, q}, {beside_lse, poisoned(f32, {1, 20, 2})});
  EXPECT_TRUE(is_close(floats(alone), floats(beside_lse), 0.0));
}

AMAXIS_ON_EVERY_DEVICE(DenseAttention);

using DenseAttentionOnCpu = DeviceTest;

// One thread takes backward a segment at a time; more divide each into keys and rows.
TEST_P(DenseAttentionOnCpu, LongSequencesGiveTheSameBitsWithAnyThreads) {
  for (const DenseSpec& spec : std::vector<DenseSpec>{
           {.queries = {301}, .keys = {1030}, .width = 16, .value_width = 9},
           {.dtype = f32, .queries = {601, 3}, .width = 5, .options = {.causal = Causal::top_left}},
           {.queries = {333},
            .keys = {1100},
            .heads = 3,
            .width = 24,
            .options = {.causal = Causal::bottom_right, .window = 301}},
           {.dtype = f16,
            .queries = {560},
            .keys = {290},
            .heads = 1,
            .width = 200,
            .options = {.causal = Causal::bottom_right, .window = 70}}}) {
    const DenseCall call(spec);
    const DenseResults alone = call.run(*make_context({.threads = 1}));
    EXPECT_TRUE(call.matches_reference(alone));
    for (const int threads : {3, 16}) {
      EXPECT_TRUE(are_identical(call.run(*make_context({.threads = threads})), alone))
          << threads << " threads, " << call.describe();
    }
  }
}

// A long first sequence of NaN leaves it all over the scratch memory that the ragged ones use.
TEST_P(DenseAttentionOnCpu, StaleScratchChangesNothing) {
  constexpr std::int64_t kFirst = 520;
  const auto context = make_context({.threads = 1});
  for (const DType dtype : {bf16, f32}) {
    for (const char* gradients : {"qkv", "q", "kv"}) {
      DenseCall call({.dtype = dtype,
                      .queries = {kFirst, 9, 1, 97, 33},
                      .keys = {kFirst, 1, 35, 67, 129},
                      .heads = 1,
                      .width = 5,
                      .options = {.causal = Causal::bottom_right},
                      .gradients = gradients});
      const DenseResults clean = call.run(*context);
      for (std::vector<float>* input : {&call.q, &call.k, &call.v, &call.dout}) {
        std::fill_n(input->begin(), kFirst * 5, NAN);
      }
      const DenseResults got = call.run(*context);
      for (const auto result :
           {&DenseResults::out, &DenseResults::dq, &DenseResults::dk, &DenseResults::dv}) {
        if ((got.*result).empty()) continue;
        EXPECT_TRUE(is_close(std::span(got.*result).subspan(kFirst * 5),
                             std::span(clean.*result).subspan(kFirst * 5), 0.0))
            << call.describe();
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, DenseAttentionOnCpu, ::testing::ValuesIn(cpu_targets()),
                         [](const auto& instance) { return instance.param; });

}  // namespace
}  // namespace amaxis::test
