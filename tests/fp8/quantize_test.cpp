#include "amaxis/fp8/quantize.h"

#include <cfenv>
#include <cmath>
#include <numeric>

#include "amaxis/core/internal/codec.h"
#include "support/matrices.h"

namespace amaxis::test {
namespace {

class Quantize : public DeviceTest {
 protected:
  // The codes of x under a given scale, through a primed state.
  std::vector<float> codes_with_scale(const TensorView& x, DType format, float scale) {
    ScalingState state(
        ctx(),
        {.scaling = Scaling::delayed, .formats = {.input = format}, .first_step = FirstStep::unit});
    ScalingSnapshot snapshot = state.read(ctx());
    snapshot.scales[0] = scale;
    state.write(ctx(), snapshot);
    const Tensor codes(ctx(), format, x.shape());
    const Tensor used(ctx(), DType::f32, {1});
    quantize_delayed(ctx(), x, state, Role::input, {.codes = codes, .scale = used});
    return code_bytes(ctx(), codes);
  }

  void expect_reference_codes(const TensorView& x, DType format, float scale) {
    const auto expected = reference::quantize(reference::read(ctx(), x), format, scale);
    EXPECT_TRUE(is_identical(codes_with_scale(x, format, scale), code_bytes(expected.codes)))
        << to_string(x.dtype()) << " to " << to_string(format) << " with scale " << scale;
  }

  void expect_current(const TensorView& x, DType format, const ScaleOptions& options = {}) {
    const auto expected = reference::quantize_current(reference::read(ctx(), x), format, options);
    const Tensor codes = poisoned(format, x.shape());
    const Tensor transposed = poisoned(format, {x.size(1), x.size(0)});
    const Tensor scale = poisoned(DType::f32, {1});
    const Fp8Output outputs[] = {
        {codes, {}, scale}, {{}, transposed, scale}, {codes, transposed, scale}};
    for (const Fp8Output& out : outputs) {
      zero(ctx(), codes);
      zero(ctx(), transposed);
      quantize_current(ctx(), x, out, options);
      EXPECT_EQ(floats(scale)[0], expected.scale);
      for (const TensorView& got :
           {out.codes, out.transposed ? transposed.transpose(0, 1) : TensorView()}) {
        if (!got) continue;
        EXPECT_TRUE(is_identical(code_bytes(ctx(), got), code_bytes(expected.codes)))
            << to_string(x.dtype()) << " " << to_string(x.shape());
      }
    }
  }
};
AMAXIS_ON_EVERY_DEVICE(Quantize);

TEST_P(Quantize, EncodesAll65536ValuesOfFp16AndBf16) {
  std::vector<std::uint16_t> bits(65536);
  std::iota(bits.begin(), bits.end(), 0);
  for (const DType dtype : {DType::f16, DType::bf16}) {
    const Tensor x(ctx(), dtype, {256, 256});
    copy(ctx(), TensorView(bits.data(), dtype, Device::cpu(), x.shape()), x);
    for (const DType format : kFp8Types) {
      for (const float scale : {1.0f, 0.0123f, 0x1p-126f, 3e30f}) {
        expect_reference_codes(x, format, scale);
      }
    }
  }
}

TEST_P(Quantize, RoundsTheTrueQuotientAtAndBesideEveryTie) {
  for (const DType format : kFp8Types) {
    for (const float scale : {1.0f, 3.0f, 0.7f, 1.9999999f, 1.1e-36f, 5.3e31f}) {
      std::vector<float> values;
      for (std::uint32_t code = 0; code < format_of(format).largest_code; ++code) {
        const float tie = (decode_fp8(code, format) + decode_fp8(code + 1, format)) / 2 * scale;
        values.insert(values.end(),
                      {tie, -tie, std::nextafter(tie, 0.0f), std::nextafter(tie, INFINITY)});
      }
      expect_reference_codes(tensor(values, DType::f32, {std::ssize(values)}), format, scale);
    }
  }
}

TEST_P(Quantize, FiniteValuesSaturateAndInfiniteQuotientsStayVisible) {
  const Tensor x = tensor({1e6f, -1e6f, INFINITY, -INFINITY, NAN, -0.0f, 3e38f}, DType::f32, {7});
  EXPECT_EQ(codes_with_scale(x, DType::e4m3, 0.5f),
            (std::vector<float>{0x7E, 0xFE, 0x7F, 0x7F, 0x7F, 0x80, 0x7F}));
  EXPECT_EQ(codes_with_scale(x, DType::e5m2, 0.5f),
            (std::vector<float>{0x7B, 0xFB, 0x7C, 0xFC, 0x7F, 0x80, 0x7C}));
}

TEST_P(Quantize, CurrentScalingMatchesTheReferenceInEveryLayout) {
  const Shape shapes[] = {{1, 1}, {0, 8}, {5, 0}, {3, 17}, {70, 261}, {128, 144}};
  for (const Shape& shape : shapes) {
    for (const DType dtype : kFloatTypes) {
      expect_current(random(dtype, shape, 1, 5.0f), DType::e4m3);
    }
  }
  expect_current(random(DType::bf16, {33, 100}, 2).slice(1, 3, 67), DType::e5m2);
  expect_current(random(DType::bf16, {48, 96}, 2).slice(1, 16, 80), DType::e5m2, {3, true});
}

TEST_P(Quantize, TheAmaxIsFoundWhereverItIs) {
  const Shape shape{3, 90001};  // several tasks or blocks, and a ragged end
  const Tensor codes(ctx(), DType::e4m3, shape);
  const Tensor scale(ctx(), DType::f32, {1});
  for (const std::int64_t position : {0, 90000, 140000, 270002}) {
    for (const float planted : {-896.0f, NAN}) {
      std::vector<float> values(shape.elements(), 1.0f);
      values[position] = planted;
      quantize_current(ctx(), tensor(values, DType::bf16, shape), {.codes = codes, .scale = scale});
      EXPECT_EQ(floats(scale)[0], std::isnan(planted) ? 1.0f : 2.0f) << position;
    }
  }
}

TEST_P(Quantize, ATensorOf1eMinus38GetsAFiniteNonzeroScale) {
  const Tensor x = tensor({1e-38f, -1e-38f}, DType::f32, {2});
  const Tensor codes(ctx(), DType::e4m3, {2});
  const Tensor scale(ctx(), DType::f32, {1});
  const Tensor back(ctx(), DType::f32, {2});
  quantize_current(ctx(), x, {.codes = codes, .scale = scale});
  dequantize(ctx(), codes, scale, back);
  EXPECT_EQ(floats(scale)[0], 0x1p-126f);
  EXPECT_TRUE(is_close(floats(back), floats(x), 0x1p-4));
}

TEST(QuantizeOnCpu, TheHostsRoundingModeDoesNotChangeTheCodes) {
  Context ctx(Device::cpu());
  const Tensor x = from_floats(ctx, random_values(4096, 3), DType::f32, {64, 64});
  const auto expected = reference::quantize_current(reference::read(ctx, x), DType::e4m3);
  const Tensor codes(ctx, DType::e4m3, x.shape());
  const Tensor scale(ctx, DType::f32, {1});
  std::fesetround(FE_UPWARD);
  quantize_current(ctx, x, {.codes = codes, .scale = scale});
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
  EXPECT_TRUE(is_identical(code_bytes(ctx, codes), code_bytes(expected.codes)));
}

TEST_P(Quantize, DequantizeDecodesAllCodes) {
  std::vector<std::uint8_t> bytes(256);
  std::iota(bytes.begin(), bytes.end(), 0);
  for (const DType format : kFp8Types) {
    const Tensor codes(ctx(), format, {256});
    copy(ctx(), TensorView(bytes.data(), format, Device::cpu(), {256}), codes);
    std::vector<float> expected(256);
    for (const std::uint8_t code : bytes) {
      expected[code] = static_cast<float>(reference::decode(code, format) * 0.25);
    }
    for (const DType dtype : kFloatTypes) {
      const Tensor out = Tensor::zeros(ctx(), dtype, {256});
      dequantize(ctx(), codes, tensor({0.25f}, DType::f32, {1}), out);
      EXPECT_TRUE(is_identical(floats(out), expected)) << to_string(format) << to_string(dtype);
    }
  }
}

TEST_P(Quantize, BadArgumentsAreNamedAndChangeNothing) {
  const Tensor x = random(DType::f32, {4, 8}, 4);
  const Tensor codes = Tensor::zeros(ctx(), DType::e4m3, {4, 8});
  const Tensor scale = Tensor::zeros(ctx(), DType::f32, {1});
  const Fp8Output out{.codes = codes, .scale = scale};
  const TensorView elsewhere(x.data(), DType::f32, Device::cuda(7), x.shape());
  ScalingState state(ctx(), {.scaling = Scaling::delayed});
  const std::int64_t launches = ctx().stats().kernel_launches;

  EXPECT_REFUSED(quantize_current(ctx(), elsewhere, out), "x", "cuda:7");
  EXPECT_REFUSED(quantize_current(ctx(), x.reinterpret(DType::i32), out), "x", "i32");
  EXPECT_REFUSED(quantize_current(ctx(), x.slice(0, 0, 3), out), "codes", "[3, 8]", "[4, 8]");
  EXPECT_REFUSED(quantize_current(ctx(), x, {.codes = codes}), "scale", "none");
  EXPECT_REFUSED(quantize_current(ctx(), x, {.scale = scale}), "codes", "none");
  EXPECT_REFUSED(quantize_current(ctx(), x, {codes, codes, scale}), "transposed", "[8, 4]");
  EXPECT_REFUSED(quantize_current(ctx(), x, out, {.margin = 17}), "margin", "17");
  EXPECT_REFUSED(quantize_delayed(ctx(), x, state, Role::grad, out), "codes", "e5m2", "e4m3");
  EXPECT_EQ(ctx().stats().kernel_launches, launches);
}

}  // namespace
}  // namespace amaxis::test
