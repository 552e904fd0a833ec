#include "check/generator.h"

#include <utility>

#include "amaxis/core/copy.h"

namespace amaxis::tools {

using reference::Codes;
using reference::Matrix;

Generator::Generator(std::string op, const GeneratorOptions& options,
                     std::function<void(const Case&)> consume)
    : op_(std::move(op)), options_(options), consume_(std::move(consume)) {}

void Generator::begin(const std::string& name, Params params) {
  case_ = Case();
  case_.name = op_ + " " + name;
  case_.op = op_;
  case_.params = std::move(params);
  std::seed_seq seed(name.begin(), name.end());
  engine_.seed(seed);
}

Matrix Generator::random(std::int64_t rows, std::int64_t columns, double deviation) {
  std::normal_distribution<float> normal(0, static_cast<float>(deviation));
  Matrix values(rows, columns);
  std::generate_n(values.data(), values.size(), [&] { return normal(engine_); });
  return values;
}

Matrix Generator::input(const std::string& name, const Matrix& values, DType dtype) {
  return input(name, values, dtype, {values.rows(), values.cols()});
}

Matrix Generator::input(const std::string& name, const Matrix& values, DType dtype,
                        const Shape& shape) {
  const std::vector<float> floats(values.data(), values.data() + values.size());
  const Tensor stored = from_floats(host_, floats, dtype, {values.rows(), values.cols()});
  case_.tensors.put(host_, "in." + name, stored.reshape(shape));
  return reference::read(host_, stored);
}

Matrix Generator::random_input(const std::string& name, DType dtype, const Shape& shape) {
  return input(name, random(shape.with(-1, 1).elements(), shape[-1]), dtype, shape);
}

void Generator::input(const std::string& name, const Codes& bytes, const Shape& shape) {
  case_.tensors.put(host_, "in." + name, TensorView(bytes.data(), DType::u8, Device::cpu(), shape));
}

void Generator::input(const std::string& name, std::span<const std::int64_t> integers) {
  case_.tensors.put(host_, "in." + name,
                    TensorView(integers.data(), DType::i64, Device::cpu(), {std::ssize(integers)}));
}

void Generator::input(const std::string& name, const std::vector<std::int32_t>& integers,
                      const Shape& shape) {
  case_.tensors.put(host_, "in." + name,
                    TensorView(integers.data(), DType::i32, Device::cpu(), shape));
}

void Generator::expect(const std::string& name, const Matrix& values, double max_error) {
  Expected& expected = case_.expected[name];
  expected.values.insert(expected.values.end(), values.data(), values.data() + values.size());
  expected.max_error = max_error;
}

void Generator::expect(const std::string& name, const Codes& codes) {
  std::vector<double>& values = case_.expected[name].values;
  values.insert(values.end(), codes.data(), codes.data() + codes.size());
}

void Generator::expect(const std::string& name, double value) {
  case_.expected[name].values.push_back(value);
}

}  // namespace amaxis::tools
