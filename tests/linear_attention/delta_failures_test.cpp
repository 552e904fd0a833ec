// Inputs on which other implementations of the delta rule have failed.
#include <algorithm>
#include <cmath>
#include <functional>

#include "linear_attention/delta_call.h"

namespace amaxis::test {
namespace {

void repeat_first_key(const DeltaSizes& sizes, DeltaValues& values, float beta) {
  for (std::size_t i = 0; i < values.k.size(); ++i) {
    values.k[i] = values.k[i % sizes.key_size];
  }
  std::ranges::fill(values.beta, beta);
  std::ranges::fill(values.g, -0.01f);
}

class DeltaFailures : public DeviceTest {
 protected:
  using Edit = std::function<void(const DeltaSizes&, DeltaValues&)>;

  /// Both kinds of gate, on the tensor-core kernels and the general ones.
  void expect_correct(const std::vector<std::int64_t>& offsets, const Edit& edit = {},
                      double amplification = 1) {
    for (const DType dtype : kFloatTypes) {
      for (const bool per_channel : {false, true}) {
        const DeltaSizes sizes{
            .offsets = offsets, .key_size = 32, .per_channel = per_channel, .dtype = dtype};
        DeltaValues values(sizes);
        if (edit) edit(sizes, values);
        DeltaCall(ctx(), sizes, values).expect_matches_reference(amplification);
      }
    }
  }
};

// All 64 pairs of a token in its chunk are as large as their sum, and their rounding errors add as
// squares.
TEST_P(DeltaFailures, OneKeyRepeatedAtABetaNearOne) {
  expect_correct(
      {0, 100},
      [](const DeltaSizes& sizes, DeltaValues& values) { repeat_first_key(sizes, values, 0.99f); },
      8);
}

// Nothing damps an error here, so 16-bit operands would make it grow from chunk to chunk. The
// second sequence is an ordinary one, which shares the call.
TEST_P(DeltaFailures, OneKeyRepeatedAtABetaOfTwo) {
  for (const bool per_channel : {false, true}) {
    const DeltaSizes sizes{.offsets = {0, 1024, 1094}, .per_channel = per_channel};
    DeltaValues values(sizes);
    std::fill_n(values.k.begin(), 1024 * sizes.key_size, 0.25f);
    std::fill_n(values.beta.begin(), 1024, 2.0f);
    std::fill_n(values.beta.begin() + 1024, 70, 0.5f);
    std::ranges::fill(values.g, -0.001f);
    DeltaCall(ctx(), sizes, values).expect_matches_reference();
  }
  const auto repeat = [](const DeltaSizes& sizes, DeltaValues& values) {
    repeat_first_key(sizes, values, 2.0f);
  };
  expect_correct({0, 100}, repeat, 8);
}

TEST_P(DeltaFailures, CorrelatedKeys) {
  expect_correct({0, 100}, [](const DeltaSizes& sizes, DeltaValues& values) {
    const std::vector<float> own = values.k;
    for (std::size_t i = 0; i < own.size(); ++i) {
      values.k[i] = 0.9f * (0.95f * own[i % sizes.key_size] + 0.31f * own[own.size() - 1 - i]);
    }
    std::ranges::fill(values.beta, 1.0f);
    std::ranges::fill(values.g, -0.02f);
  });
}

TEST_P(DeltaFailures, DecayOfOneTrillionthAToken) {
  expect_correct({0, 70}, [](const DeltaSizes&, DeltaValues& values) {
    std::ranges::fill(values.g, std::log(1e-12f));
  });
}

TEST_P(DeltaFailures, GatesOfZeroAndMinusThirtyMixed) {
  expect_correct({0, 70}, [](const DeltaSizes&, DeltaValues& values) {
    for (std::size_t i = 0; i < values.g.size(); ++i) {
      values.g[i] = i % 2 == 0 ? 0.0f : -30.0f;
    }
  });
}

TEST_P(DeltaFailures, GatesOfMinusInfinity) {
  expect_correct({0, 70}, [](const DeltaSizes&, DeltaValues& values) {
    for (std::size_t i = 0; i < values.g.size(); i += 21) {
      values.g[i] = -INFINITY;
    }
  });
}

TEST_P(DeltaFailures, EmptySequences) {
  expect_correct({0, 0, 5, 5, 70});
  expect_correct({0, 0});
}

TEST_P(DeltaFailures, RaggedLengthsWithNanPastEveryBuffer) {
  for (const std::int64_t tokens : {1, 63, 65}) {
    SCOPED_TRACE(tokens);
    expect_correct({0, tokens});
  }
}

// More sequences times heads than a grid's second or third axis holds. Most are empty, to be quick.
TEST_P(DeltaFailures, ManySequencesOfManyHeads) {
  if (is_emulated()) GTEST_SKIP() << "too slow for the sanitizers: EmulatedDeltaRule does this";
  DeltaSizes sizes{.offsets = std::vector<std::int64_t>(2051), .heads = 32};
  sizes.key_size = sizes.value_size = GetParam() == "cuda" ? 8 : 1;  // 8 reaches the tensor cores
  sizes.offsets.back() = 2;
  DeltaCall(ctx(), sizes, DeltaValues(sizes)).expect_matches_reference();
}

AMAXIS_ON_EVERY_DEVICE(DeltaFailures);

}  // namespace
}  // namespace amaxis::test
