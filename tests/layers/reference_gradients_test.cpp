#include <gtest/gtest.h>
#include <functional>
#include "amaxis/reference/model_ops.h"
#include "support/values.h"

namespace amaxis::test {
namespace {

// The kernels are compared with the references, and the references' gradients with differences.

using reference::Matrix;

Matrix random_matrix(std::int64_t rows, std::int64_t columns, std::uint32_t seed) {
  const std::vector<float> values = random_values(rows * columns, seed);
  Matrix matrix(rows, columns);
  std::copy(values.begin(), values.end(), matrix.data());
  return matrix;
}

// `gradient` is that of Σ dy * forward() with respect to `argument`, which `forward` reads.
void expect_gradient(const std::function<Matrix()>& forward, const Matrix& dy, Matrix& argument,
                     const Matrix& gradient) {
  constexpr double kStep = 1e-5;
  ASSERT_EQ(gradient.size(), argument.size());
  for (Eigen::Index i = 0; i < argument.size(); ++i) {
    const double original = argument(i);
    argument(i) = original + kStep;
    const Matrix above = forward();
    argument(i) = original - kStep;
    const Matrix below = forward();
    argument(i) = original;
    EXPECT_NEAR(gradient(i), (above - below).cwiseProduct(dy).sum() / (2 * kStep), 1e-7) << i;
  }
}

class ReferenceGradients : public ::testing::Test {
 protected:
  Matrix x_ = random_matrix(7, 5, 1);
  Matrix dy_ = random_matrix(7, 5, 2);
};

TEST_F(ReferenceGradients, RmsNorm) {
  Matrix weight = random_matrix(1, 5, 3);
  const auto forward = [&] { return reference::rms_norm(x_, weight, 0.1); };
  const auto gradients = reference::rms_norm_backward(x_, weight, dy_, 0.1);
  expect_gradient(forward, dy_, x_, gradients.input);
  expect_gradient(forward, dy_, weight, gradients.weight);
}

TEST_F(ReferenceGradients, Swiglu) {
  Matrix up = random_matrix(7, 5, 3);
  const auto forward = [&] { return reference::swiglu(x_, up); };
  const auto gradients = reference::swiglu_backward(x_, up, dy_);
  expect_gradient(forward, dy_, x_, gradients.gate);
  expect_gradient(forward, dy_, up, gradients.up);
}

TEST_F(ReferenceGradients, Embedding) {
  const std::int64_t ids[] = {2, 0, 2, 6, 2, 1, 0};
  expect_gradient([&] { return reference::embedding(ids, x_); }, dy_, x_,
                  reference::embedding_backward(ids, dy_, 7));
}

TEST_F(ReferenceGradients, CrossEntropy) {
  const std::int64_t targets[] = {2, 0, -100, 4, 2, 1, 0};
  const auto forward = [&]() -> Matrix {
    return Matrix::Constant(1, 1, reference::cross_entropy(x_, targets).loss);
  };
  expect_gradient(forward, Matrix::Ones(1, 1), x_,
                  reference::cross_entropy(x_, targets).logits_gradient);
}

TEST_F(ReferenceGradients, ShortConv) {
  const std::int64_t offsets[] = {0, 2, 2, 7};
  Matrix weight = random_matrix(5, 4, 3);
  const auto forward = [&] { return reference::short_conv(offsets, x_, weight); };
  const auto gradients = reference::short_conv_backward(offsets, x_, weight, dy_);
  expect_gradient(forward, dy_, x_, gradients.input);
  expect_gradient(forward, dy_, weight, gradients.weight);
}

}  // namespace
}  // namespace amaxis::test
