#include "amaxis/fp8/scaled_mm.h"

#include <cmath>
#include <random>

#include "support/matrices.h"

namespace amaxis::test {
namespace {

struct Problem {
  std::int64_t m, n, k;
  DType format_a = DType::e4m3;
  DType format_b = DType::e4m3;
  bool transpose_a = false;
  bool transpose_b = true;
  ScalePer scales_a = ScalePer::tensor;
  ScalePer scales_b = ScalePer::tensor;
  DType result = DType::f32;
  bool bias = false;
  bool accumulate = false;
  std::int64_t padding = 0;  // unused NaN columns after each stored row
  Strategy strategy = Strategy::automatic;
};

// Of an operand's scales, as [outer, k].
Shape scale_shape(ScalePer per, std::int64_t outer, std::int64_t k) {
  const auto blocks = [](std::int64_t size) { return (size + kScaleBlock - 1) / kScaleBlock; };
  if (per == ScalePer::tile) return {blocks(outer), blocks(k)};
  return {per == ScalePer::tensor ? 1 : outer, per == ScalePer::run ? blocks(k) : 1};
}

class ScaledMm : public DeviceTest {
 protected:
  // Values in a tensor whose rows are followed by NaN.
  TensorView padded(DType dtype, std::int64_t rows, std::int64_t columns, std::int64_t padding) {
    std::vector<float> values = random_values(rows * (columns + padding), kept_.size());
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (std::int64_t(i) % (columns + padding) >= columns) values[i] = NAN;
    }
    return kept_.emplace_back(tensor(values, dtype, {rows, columns + padding}))
        .slice(1, 0, columns);
  }

  ScaledOperand operand(DType format, const Shape& shape, bool transpose, const Shape& scales,
                        std::int64_t padding) {
    return {padded(format, shape[transpose ? 1 : 0], shape[transpose ? 0 : 1], padding),
            padded(DType::f32, scales[0], scales[1], 0), transpose};
  }

  reference::Matrix read(const TensorView& view) { return reference::read(ctx(), view); }
  reference::Matrix logical(const ScaledOperand& operand) {
    return read(operand.transpose ? operand.codes.transpose(0, 1) : operand.codes);
  }

  void expect_reference(const Problem& p) {
    const auto a = operand(p.format_a, {p.m, p.k}, p.transpose_a, scale_shape(p.scales_a, p.m, p.k),
                           p.padding);
    const Shape of_b = scale_shape(p.scales_b, p.n, p.k);
    const auto b = operand(p.format_b, {p.k, p.n}, p.transpose_b, {of_b[1], of_b[0]}, p.padding);
    const TensorView bias = p.bias ? padded(DType::bf16, 1, p.n, 0).reshape({p.n}) : TensorView();
    const TensorView c = p.accumulate ? padded(p.result, p.m, p.n, p.padding)
                                      : kept_.emplace_back(poisoned(p.result, {p.m, p.n}));
    const reference::Matrix a_scales = reference::spread_scales(read(a.scale), p.m, p.k);
    const reference::Matrix b_scales =
        reference::spread_scales(read(b.scale).transpose(), p.n, p.k);
    const reference::Matrix a_values = logical(a).cwiseProduct(a_scales);
    const reference::Matrix b_values = logical(b).cwiseProduct(b_scales.transpose());
    reference::Matrix expected = a_values * b_values;
    if (p.bias) expected += read(bias).replicate(p.m, 1);
    if (p.accumulate) expected += read(c);

    scaled_mm(ctx(), a, b, p.accumulate ? accumulate(c) : Output(c),
              {.bias = bias, .strategy = p.strategy});
    // FP8 tensor cores keep about 14 bits while they add.
    const bool native = has_native_fp8(ctx()) && p.strategy != Strategy::carrier;
    EXPECT_TRUE(
        is_close(floats(c), flat(expected), tolerance_of(p.result) + (native ? 0x1p-10 : 0)))
        << p.m << " x " << p.n << " x " << p.k << ", transposes " << p.transpose_a << p.transpose_b;
    kept_.clear();
  }

 private:
  std::vector<Tensor> kept_;
};
AMAXIS_ON_EVERY_DEVICE(ScaledMm);

TEST_P(ScaledMm, AllTransposesAndFormatPairs) {
  for (int bits = 0; bits < 16; ++bits) {
    for (const Shape& size : {Shape{33, 17, 75}, Shape{32, 48, 64}}) {
      expect_reference({size[0], size[1], size[2], kFp8Types[bits & 1], kFp8Types[(bits >> 1) & 1],
                        (bits & 4) != 0, (bits & 8) != 0});
    }
  }
}

TEST_P(ScaledMm, RandomSizesAndOptions) {
  std::mt19937 random(2);
  const std::int64_t sizes[] = {0, 1, 2, 7, 16, 31, 48, 65, 100};
  const auto size = [&] { return sizes[random() % std::size(sizes)]; };
  const auto flip = [&] { return random() % 2 == 0; };
  const auto per = [&] { return static_cast<ScalePer>(random() % 4); };
  for (int trial = 0; trial < 80; ++trial) {
    expect_reference({size(), size(), size(), kFp8Types[flip()], kFp8Types[flip()], flip(), flip(),
                      per(), per(), kFloatTypes[random() % 3], flip(), flip(), flip() ? 0 : size(),
                      flip() ? Strategy::automatic : Strategy::carrier});
  }
}

TEST_P(ScaledMm, SizesThatSpanSeveralCacheBlocks) {
  for (const bool transpose : {false, true}) {
    for (const Shape& size : {Shape{1100, 20, 530}, Shape{9, 600, 1030}}) {
      expect_reference({.m = size[0],
                        .n = size[1],
                        .k = size[2],
                        .transpose_a = transpose,
                        .transpose_b = transpose,
                        .scales_a = transpose ? ScalePer::run : ScalePer::row,
                        .scales_b = transpose ? ScalePer::tile : ScalePer::row,
                        .bias = true});
    }
  }
}

TEST_P(ScaledMm, EveryPairOfScaleShapesOverSeveralBlocks) {
  for (int pair = 0; pair < 16; ++pair) {
    const bool aligned = pair % 3 == 0;
    expect_reference({.m = aligned ? 136 : 130,
                      .n = aligned ? 144 : 133,
                      .k = aligned ? 144 : 259,
                      .transpose_a = pair % 5 == 0,
                      .scales_a = static_cast<ScalePer>(pair / 4),
                      .scales_b = static_cast<ScalePer>(pair % 4),
                      .result = kFloatTypes[pair / 2 % 3],
                      .bias = pair % 2 == 0,
                      .accumulate = pair % 7 < 3,
                      .strategy = pair == 11 ? Strategy::carrier : Strategy::automatic});
  }
}

TEST_P(ScaledMm, ScalesFarApartDoNotOverflowOnTheWay) {
  const Tensor codes = tensor(std::vector<float>(256, 448.0f), DType::e4m3, {16, 16});
  const Tensor huge = tensor({0x1p120f}, DType::f32, {1});
  const Tensor tiny = tensor({0x1p-120f}, DType::f32, {1});
  const Tensor c = poisoned(DType::f32, {16, 16});
  for (const Strategy strategy : {Strategy::automatic, Strategy::carrier}) {
    scaled_mm(ctx(), {codes, huge}, {codes, tiny, true}, c, {.strategy = strategy});
    EXPECT_EQ(floats(c)[0], 16 * 448 * 448);
    scaled_mm(ctx(), {codes, tiny}, {codes, huge, true}, c, {.strategy = strategy});
    EXPECT_EQ(floats(c)[0], 16 * 448 * 448);
  }
}

TEST_P(ScaledMm, ANanCodeReachesItsOwnRowOnly) {
  const Tensor one = tensor({1}, DType::f32, {1});
  const Tensor c(ctx(), DType::f32, {2, 1});
  for (const DType format : kFp8Types) {
    const Tensor a = tensor({1, NAN, 2, 3}, format, {2, 2});
    scaled_mm(ctx(), {a, one}, {tensor({1, 1}, DType::e4m3, {2, 1}), one}, c);
    EXPECT_TRUE(is_identical(floats(c), std::vector<float>{NAN, 5}));
  }
}

TEST_P(ScaledMm, ResultsDoNotDependOnTheThreadCount) {
  const Tensor a = random(DType::e4m3, {200, 600}, 1);
  const Tensor b = random(DType::e5m2, {600, 130}, 2);
  const Tensor scale = tensor({0.3f}, DType::f32, {1});
  std::vector<std::vector<float>> results;
  for (const int threads : {1, 5}) {
    const auto other = make_context({.threads = threads});
    const Tensor c(*other, DType::f32, {200, 130});
    scaled_mm(*other, {a, scale}, {b, scale}, c);
    results.push_back(to_floats(*other, c));
  }
  EXPECT_TRUE(is_identical(results[0], results[1]));
}

TEST_P(ScaledMm, BadArgumentsAreNamed) {
  const Tensor a = random(DType::e5m2, {4, 8}, 1);
  const Tensor one = tensor({1}, DType::f32, {1});
  const Tensor c = Tensor::zeros(ctx(), DType::f32, {4, 4});
  const ScaledOperand b{a, one, true};
  EXPECT_REFUSED(scaled_mm(ctx(), {a, one}, {a, one}, c), "b.codes", "[8, 8]", "[4, 8]");
  EXPECT_REFUSED(scaled_mm(ctx(), {c, one}, b, c), "a.codes", "e4m3 or e5m2", "f32");
  EXPECT_REFUSED(scaled_mm(ctx(), {a, c.slice(0, 0, 1)}, b, c), "a.scale", "[4, 1]", "[1, 4]");
  EXPECT_REFUSED(scaled_mm(ctx(), {a, one}, b, c.slice(0, 0, 2)), "c", "[4, 4]");
  EXPECT_REFUSED(scaled_mm(ctx(), {a, one}, b, c, {.bias = one}), "bias", "[4]");
  EXPECT_REFUSED(scaled_mm(ctx(), {a, one}, b, c, {.strategy = Strategy::native}), "native",
                 has_native_fp8(ctx()) ? "e5m2 by e5m2" : "tensor cores");
  EXPECT_EQ(floats(c), std::vector<float>(16));
}

}  // namespace
}  // namespace amaxis::test
