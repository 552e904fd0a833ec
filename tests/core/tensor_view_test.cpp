#include "amaxis/core/tensor_view.h"

#include <numeric>

#include "amaxis/core/copy.h"
#include "amaxis/core/internal/check.h"
#include "support/values.h"

namespace amaxis::test {
namespace {

class Views : public ::testing::Test {
 protected:
  Views() { std::iota(values.begin(), values.end(), 0.0f); }

  std::vector<float> read(const TensorView& view) { return to_floats(ctx, view); }

  Context ctx{Device::cpu()};
  std::vector<float> values = std::vector<float>(24);
  TensorView whole{values.data(), DType::f32, Device::cpu(), {2, 3, 4}};
};

TEST_F(Views, SliceSelectAndTransposeShareTheMemory) {
  EXPECT_EQ(read(whole.slice(2, 1, 3).select(0, 1)), (std::vector<float>{13, 14, 17, 18, 21, 22}));
  EXPECT_EQ(read(whole.select(1, 2).transpose(0, 1)),
            (std::vector<float>{8, 20, 9, 21, 10, 22, 11, 23}));
  EXPECT_EQ(whole.select(-1, 0).shape(), (Shape{2, 3}));
}

TEST_F(Views, ReshapeSplitsAndMergesEvenlySpacedAxes) {
  const TensorView columns = whole.slice(2, 0, 2);
  EXPECT_EQ(columns.reshape({6, 2}).strides(), (Shape{4, 1}));
  EXPECT_EQ(read(columns.reshape({3, 2, 1, 2})), read(columns));
  EXPECT_REFUSED(columns.reshape({12}), "cannot be viewed as [12]");
  EXPECT_REFUSED(whole.reshape({5, 5}), "differ in size");
}

TEST_F(Views, ImpossibleViewsAreRefused) {
  float* none = nullptr;
  auto* odd = reinterpret_cast<char*>(values.data()) + 1;
  EXPECT_REFUSED(TensorView(none, DType::f32, Device::cpu(), {2}), "null");
  EXPECT_REFUSED(TensorView(odd, DType::f32, Device::cpu(), {2}), "aligned");
  EXPECT_REFUSED(TensorView(odd, DType::u8, Device::cpu(), {-1}), "negative");
  EXPECT_REFUSED(TensorView(odd, DType::u8, Device::cpu(), {1LL << 40, 1LL << 40}), "too large");
  EXPECT_REFUSED(TensorView(odd, DType::u8, Device::cpu(), {2}, {-1}), "strides");
  EXPECT_REFUSED(TensorView(odd, DType::u8, Device::cpu(), {9}, {INT64_MAX / 2}), "too large");
  EXPECT_REFUSED(whole.slice(0, 1, 3), "outside axis 0");
  EXPECT_REFUSED(whole.size(3), "no axis 3");
}

TEST_F(Views, OverlapIsRefusedButNeighbouringColumnsAreNot) {
  const Check check(ctx, "op");
  check.apart("a", whole.slice(2, 0, 2), "b", whole.slice(2, 2, 4));
  check.apart("a", whole.slice(1, 2, 3), "b", whole.slice(1, 0, 2));
  check.apart("a", whole.select(0, 0), "b", whole.select(0, 1));
  check.same_or_apart("a", whole, "b", whole);
  EXPECT_REFUSED(check.apart("a", whole.slice(2, 0, 3), "b", whole.slice(2, 2, 4)), "overlaps b");
  EXPECT_REFUSED(check.apart("a", whole, "b", whole), "op: a: ");
}

TEST_F(Views, ResultsMustBeWritable) {
  const Check check(ctx, "op", "layer0");
  const float* constant = values.data();
  const TensorView broadcast(values.data(), DType::f32, Device::cpu(), {3, 4}, {0, 1});
  EXPECT_REFUSED(check.output("y", {constant, DType::f32, Device::cpu(), {4}}), "layer0", "const");
  EXPECT_REFUSED(check.output("y", broadcast), "y", "overlap");
  EXPECT_REFUSED(check.input("x", whole.transpose(1, 2)).rows(), "contiguous last axis");
  EXPECT_REFUSED(check.input("x", whole.slice(1, 0, 2)).rows(), "evenly spaced");
}

}  // namespace
}  // namespace amaxis::test
