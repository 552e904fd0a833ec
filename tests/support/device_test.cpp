#include "support/device_test.h"

#include <cmath>

namespace amaxis::test {

std::vector<std::string> device_names() {
  std::vector<std::string> names = cpu_targets();
  names.emplace_back("cuda");
  return names;
}

void DeviceTest::SetUp() {
  if (GetParam() == "cuda" && Device::cuda_count() == 0) GTEST_SKIP() << "no GPU";
  ctx_ = make_context();
}

std::unique_ptr<Context> DeviceTest::make_context(ContextOptions options) const {
  if (GetParam() == "cuda") return std::make_unique<Context>(Device::cuda(), options);
  options.cpu_target = GetParam();
  return std::make_unique<Context>(Device::cpu(), options);
}

Tensor DeviceTest::tensor(const std::vector<float>& values, DType dtype, const Shape& shape) {
  return from_floats(ctx(), values, dtype, shape);
}

Tensor DeviceTest::random(DType dtype, const Shape& shape, std::uint32_t seed, float deviation) {
  return tensor(random_values(shape.elements(), seed, deviation), dtype, shape);
}

Tensor DeviceTest::poisoned(DType dtype, const Shape& shape) {
  return tensor(std::vector<float>(shape.elements(), NAN), dtype, shape);
}

}  // namespace amaxis::test
