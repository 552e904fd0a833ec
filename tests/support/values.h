#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <span>
#include <string_view>
#include <vector>

#include "amaxis/core/dtype.h"

namespace amaxis::test {

constexpr DType kFloatTypes[] = {DType::f32, DType::f16, DType::bf16};
constexpr DType kFp8Types[] = {DType::e4m3, DType::e5m2};

std::vector<float> random_values(std::int64_t count, std::uint32_t seed, float deviation = 1.0f);

/// The relative error allowed of FP32 arithmetic followed by one rounding to `dtype`.
double tolerance_of(DType dtype);

/// All finite, and ‖got - expected‖ <= tolerance * ‖expected‖.
::testing::AssertionResult is_close(std::span<const float> got, std::span<const double> expected,
                                    double tolerance);
::testing::AssertionResult is_close(std::span<const float> got, std::span<const float> expected,
                                    double tolerance);

/// Bit for bit, except that any NaN equals any NaN.
::testing::AssertionResult is_identical(std::span<const float> got,
                                        std::span<const float> expected);

/// `call` throws an amaxis::Error whose message holds all of `words`.
::testing::AssertionResult is_refused(const std::function<void()>& call,
                                      std::initializer_list<std::string_view> words);

}  // namespace amaxis::test

#define EXPECT_REFUSED(statement, ...) \
  EXPECT_TRUE(::amaxis::test::is_refused([&] { (void)(statement); }, {__VA_ARGS__}))
