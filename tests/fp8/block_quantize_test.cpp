// Casts with a scale for each row, run or tile.

#include <cmath>

#include "amaxis/fp8/quantize.h"
#include "support/matrices.h"

namespace amaxis::test {
namespace {

using reference::Matrix;

constexpr ScalePer kBlockKinds[] = {ScalePer::row, ScalePer::run, ScalePer::tile};

class BlockQuantize : public DeviceTest {
 protected:
  // One of a cast's two results, as the reference has it and as the device writes it.
  struct Copy {
    reference::BlockQuantized expected;
    Tensor codes;
    Tensor scales;
  };

  Copy copy_of(const Matrix& x, DType format, const ScaleOptions& options) {
    auto expected = reference::quantize_blocks(x, format, options);
    Tensor scales = poisoned(DType::f32, {expected.scales.rows(), expected.scales.cols()});
    return {std::move(expected), poisoned(format, {x.rows(), x.cols()}), std::move(scales)};
  }

  void expect_written(const Copy& copy) {
    const Matrix& scales = copy.expected.scales;
    EXPECT_TRUE(is_identical(code_bytes(ctx(), copy.codes), code_bytes(copy.expected.codes)));
    EXPECT_EQ(floats(copy.scales),
              std::vector<float>(scales.data(), scales.data() + scales.size()));
  }

  void expect_reference(const TensorView& x, DType format, const ScaleOptions& options,
                        bool as_is = true, bool transposed = true) {
    SCOPED_TRACE(to_string(x.shape()) + " per " + std::to_string(static_cast<int>(options.per)));
    const Matrix values = reference::read(ctx(), x);
    const Copy first = copy_of(values, format, options);
    const Copy second = copy_of(values.transpose(), format, options);
    Fp8Output out;
    if (as_is) out = {.codes = first.codes, .scale = first.scales};
    if (transposed) {
      out.transposed = second.codes;
      out.transposed_scale = second.scales;
    }
    quantize_current(ctx(), x, out, options);
    if (as_is) expect_written(first);
    if (transposed) expect_written(second);
  }

  // Rows and columns of many magnitudes, so that a scale from the wrong line shows.
  std::vector<float> uneven(std::int64_t rows, std::int64_t columns) {
    std::vector<float> values = random_values(rows * columns, 3);
    for (std::int64_t i = 0; i < rows * columns; ++i) {
      values[i] = std::ldexp(values[i], static_cast<int>(i / columns % 7 - i % columns % 11));
    }
    return values;
  }
};
AMAXIS_ON_EVERY_DEVICE(BlockQuantize);

TEST_P(BlockQuantize, CodesAndScalesEqualTheReferenceAtEveryEdge) {
  int turn = 0;
  for (const Shape& shape : {Shape{1, 1}, Shape{128, 128}, Shape{130, 141}, Shape{3, 400},
                             Shape{257, 8}, Shape{0, 5}, Shape{5, 0}}) {
    for (const ScalePer per : kBlockKinds) {
      const Tensor x = tensor(uneven(shape[0], shape[1]), kFloatTypes[turn / 4 % 3], shape);
      expect_reference(x, kFp8Types[turn % 2],
                       {.margin = turn % 4, .power_of_two_scale = turn % 5 == 0, .per = per});
      ++turn;
    }
  }
}

TEST_P(BlockQuantize, EitherCopyMayBeLeftOutAndRowsMayBeStrided) {
  const Tensor wide = tensor(uneven(20, 150), DType::bf16, {20, 150});
  for (const ScalePer per : kBlockKinds) {
    expect_reference(wide.slice(1, 3, 140), DType::e4m3, {.per = per}, true, false);
    expect_reference(wide.slice(1, 3, 140), DType::e4m3, {.per = per}, false, true);
  }
}

TEST_P(BlockQuantize, ZeroTinyHugeAndNonFiniteValuesAffectOnlyTheirOwnScales) {
  constexpr std::int64_t kColumns = 260;
  std::vector<float> values = uneven(8, kColumns);
  std::fill_n(values.begin(), kColumns, 0.0f);
  std::fill_n(values.begin() + kColumns, kColumns, 1e-38f);
  values[2 * kColumns + 5] = NAN;
  values[3 * kColumns + 130] = -INFINITY;
  values[4 * kColumns + 259] = 3e38f;
  const Tensor x = tensor(values, DType::f32, {8, kColumns});
  for (const ScalePer per : kBlockKinds) {
    for (const DType format : kFp8Types) {
      expect_reference(x, format, {.per = per});
    }
  }
  const Tensor scales = poisoned(DType::f32, {8, 1});
  quantize_current(ctx(), x, {.codes = poisoned(DType::e4m3, x.shape()), .scale = scales},
                   {.per = ScalePer::row});
  EXPECT_EQ(floats(scales)[0], 1.0f);
  EXPECT_EQ(floats(scales)[1], 0x1p-126f);
}

TEST_P(BlockQuantize, DequantizeReadsScalesOfEveryShape) {
  for (const std::int64_t columns : {141, 264}) {
    const Tensor x = tensor(uneven(130, columns), DType::f32, {130, columns});
    for (const ScalePer per : kBlockKinds) {
      const ScaleOptions options{.power_of_two_scale = true, .per = per};
      const Copy copy = copy_of(reference::read(ctx(), x), DType::e4m3, options);
      const Tensor out = poisoned(DType::f32, x.shape());
      quantize_current(ctx(), x, {.codes = copy.codes, .scale = copy.scales}, options);
      dequantize(ctx(), copy.codes, copy.scales, out);
      EXPECT_TRUE(is_close(floats(out), flat(copy.expected.values()), 0));
    }
  }
}

TEST_P(BlockQuantize, ScalesOfTheWrongShapeAreNamed) {
  const Tensor x = random(DType::f32, {4, 200}, 1);
  const Tensor codes(ctx(), DType::e4m3, x.shape());
  const Tensor transposed(ctx(), DType::e4m3, {200, 4});
  const Tensor runs(ctx(), DType::f32, {4, 2});
  const Tensor one(ctx(), DType::f32, {1});
  EXPECT_REFUSED(quantize_current(ctx(), x, {codes, {}, runs}, {.per = ScalePer::row}), "scale",
                 "[4, 1]");
  EXPECT_REFUSED(quantize_current(ctx(), x, {codes, transposed, runs}, {.per = ScalePer::run}),
                 "transposed_scale");
  EXPECT_REFUSED(quantize_current(ctx(), x, {codes, transposed, one, runs}), "transposed_scale",
                 "none");
  EXPECT_REFUSED(dequantize(ctx(), codes, runs.slice(0, 0, 3), x), "scale", "[4, 2]", "[3, 2]");
}

}  // namespace
}  // namespace amaxis::test
