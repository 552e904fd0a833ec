// The CUDA cast kernels at the edges of their own design: tiles, alignments and the fast quotient.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <memory>
#include <random>
#include <vector>

#include "amaxis/core/copy.h"
#include "amaxis/core/internal/codec.h"
#include "amaxis/fp8/quantize.h"
#include "support/values.h"

namespace amaxis::test {
namespace {

using Bytes = std::vector<std::uint8_t>;

class CudaQuantize : public ::testing::Test {
 protected:
  void SetUp() override {
    if (Device::cuda_count() == 0) GTEST_SKIP() << "no GPU";
    ctx_ = std::make_unique<Context>(Device::cuda());
  }

  Bytes bytes_of(const Tensor& codes) {
    Bytes bytes(codes.bytes());
    copy(*ctx_, codes, TensorView(bytes.data(), codes.dtype(), Device::cpu(), codes.shape()));
    return bytes;
  }

  void expect_exact_codes(const std::vector<float>& values, float scale, DType format) {
    LayerRecipe recipe{.scaling = Scaling::delayed};
    recipe.formats.input = format;
    ScalingSnapshot snapshot = initial_snapshot(recipe);
    snapshot.scales[0] = scale;
    snapshot.primed[0] = true;
    ScalingState state(*ctx_, recipe);
    state.write(*ctx_, snapshot);

    const Shape shape{std::ssize(values)};
    const Tensor codes(*ctx_, format, shape);
    const Tensor used(*ctx_, DType::f32, {1});
    quantize_delayed(*ctx_, from_floats(*ctx_, values, DType::f32, shape), state, Role::input,
                     {.codes = codes, .scale = used});
    const Bytes actual = bytes_of(codes);
    for (std::size_t i = 0; i < values.size(); ++i) {
      ASSERT_EQ(actual[i], encode_fp8(values[i] / scale, format))
          << std::hexfloat << values[i] << " / " << scale;
    }
  }

  // x and both copies of the codes are windows of wider buffers, whose rest must stay as it was.
  void expect_exact_windows(DType dtype, int rows, int columns, int offset, int padding) {
    const auto window = [&](const Tensor& buffer, int width) {
      return buffer.slice(0, 0, buffer.size(0) - 1).slice(1, offset, offset + width);
    };
    const Shape wide{rows + 1, offset + columns + padding};
    const Shape tall{columns + 1, offset + rows + padding};
    const Tensor x = from_floats(*ctx_, random_values(wide.elements(), rows, 1.0f), dtype, wide);
    const Tensor codes = Tensor::zeros(*ctx_, DType::e4m3, wide);
    const Tensor transposed = Tensor::zeros(*ctx_, DType::e4m3, tall);
    const Tensor used(*ctx_, DType::f32, {1});
    quantize_current(*ctx_, window(x, columns),
                     {window(codes, columns), window(transposed, rows), used});

    const std::vector<float> values = to_floats(*ctx_, window(x, columns));
    float amax = 0;
    for (const float value : values) {
      amax = std::max(amax, std::abs(value));
    }
    const float scale = amax / 448;
    Bytes expected(wide.elements());
    Bytes expected_transposed(tall.elements());
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < columns; ++column) {
        expected[row * wide[1] + offset + column] =
            expected_transposed[column * tall[1] + offset + row] =
                encode_fp8(values[row * columns + column] / scale, DType::e4m3);
      }
    }
    EXPECT_EQ(to_floats(*ctx_, used)[0], scale);
    EXPECT_TRUE(bytes_of(codes) == expected);
    EXPECT_TRUE(bytes_of(transposed) == expected_transposed);
  }

  std::unique_ptr<Context> ctx_;
};

// Inputs whose quotients lie on and beside every tie between two codes.
std::vector<float> inputs_near_ties(float scale, DType format) {
  std::vector<float> values = {0.0f, -0.0f, 0x1p-149f, -0x1p-149f};
  for (std::uint32_t code = 0; code < format_of(format).largest_code; ++code) {
    const float tie = (decode_fp8(code, format) + decode_fp8(code + 1, format)) / 2 * scale;
    const float signed_tie = code % 3 == 0 ? -tie : tie;
    values.insert(values.end(), {std::nextafter(tie, 0.0f), signed_tie, -signed_tie,
                                 std::nextafter(tie, INFINITY)});
  }
  // Finite inputs whose quotients may overflow, away from the infinities that force the slow route.
  values.insert(values.end(), {0x1p127f, -0x1p127f, 0x1p60f, 1.0f, INFINITY, -INFINITY, NAN, 1.0f});
  return values;
}

TEST_F(CudaQuantize, TiesRoundAsAnExactQuotientWouldAtEveryScale) {
  std::mt19937 random(1);
  for (int exponent = -126; exponent < 127; ++exponent) {
    const std::uint32_t mantissa = exponent % 7 == 0 ? 0x7FFFFF : random() & 0x7FFFFF;
    const float scale = std::ldexp(float_of(bits_of(1.0f) | mantissa), exponent);
    for (const DType format : {DType::e4m3, DType::e5m2}) {
      expect_exact_codes(inputs_near_ties(scale, format), scale, format);
    }
  }
}

TEST_F(CudaQuantize, EdgeTilesAndOddAlignmentsWriteExactlyTheirOwnBytes) {
  struct Case {
    int rows, columns, offset, padding;
  };
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    for (const Case c : {Case{144, 144, 0, 0}, Case{129, 131, 16, 13}, Case{135, 67, 1, 0},
                         Case{1, 300, 0, 0}, Case{900, 1, 0, 0}, Case{24, 40, 8, 8}}) {
      SCOPED_TRACE(::testing::Message() << to_string(dtype) << " " << c.rows << "x" << c.columns);
      expect_exact_windows(dtype, c.rows, c.columns, c.offset, c.padding);
    }
  }
}

}  // namespace
}  // namespace amaxis::test
