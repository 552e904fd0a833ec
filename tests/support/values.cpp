#include "support/values.h"

#include <bit>
#include <cmath>
#include <random>

#include "amaxis/core/error.h"

namespace amaxis::test {

using ::testing::AssertionFailure;
using ::testing::AssertionResult;
using ::testing::AssertionSuccess;

std::vector<float> random_values(std::int64_t count, std::uint32_t seed, float deviation) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) {
    value = normal(generator) * deviation;
  }
  return values;
}

double tolerance_of(DType dtype) {
  if (dtype == DType::bf16) return 0x1p-8;
  return dtype == DType::f16 ? 0x1p-11 : 2e-6;
}

AssertionResult is_close(std::span<const float> got, std::span<const double> expected,
                         double tolerance) {
  if (got.size() != expected.size()) {
    return AssertionFailure() << got.size() << " values, expected " << expected.size();
  }
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (!std::isfinite(got[i])) return AssertionFailure() << "value " << i << " is " << got[i];
    error += (got[i] - expected[i]) * (got[i] - expected[i]);
    norm += expected[i] * expected[i];
  }
  if (std::sqrt(error) <= tolerance * std::sqrt(norm)) return AssertionSuccess();
  return AssertionFailure() << "relative error " << std::sqrt(error / norm) << " > " << tolerance;
}

AssertionResult is_close(std::span<const float> got, std::span<const float> expected,
                         double tolerance) {
  return is_close(got, std::vector<double>(expected.begin(), expected.end()), tolerance);
}

AssertionResult is_identical(std::span<const float> got, std::span<const float> expected) {
  if (got.size() != expected.size()) {
    return AssertionFailure() << got.size() << " values, expected " << expected.size();
  }
  for (std::size_t i = 0; i < got.size(); ++i) {
    const bool both_nan = std::isnan(got[i]) && std::isnan(expected[i]);
    if (!both_nan && std::bit_cast<int>(got[i]) != std::bit_cast<int>(expected[i])) {
      return AssertionFailure() << "value " << i << " is " << got[i] << ", not " << expected[i];
    }
  }
  return AssertionSuccess();
}

AssertionResult is_refused(const std::function<void()>& call,
                           std::initializer_list<std::string_view> words) {
  try {
    call();
  } catch (const Error& error) {
    for (const std::string_view word : words) {
      if (std::string_view(error.what()).find(word) == std::string_view::npos) {
        return AssertionFailure() << "no \"" << word << "\" in: " << error.what();
      }
    }
    return AssertionSuccess();
  }
  return AssertionFailure() << "the call was accepted";
}

}  // namespace amaxis::test
