#pragma once

#include "amaxis/reference/fp8.h"
#include "support/device_test.h"

namespace amaxis::test {

inline std::span<const double> flat(const reference::Matrix& matrix) {
  return {matrix.data(), static_cast<std::size_t>(matrix.size())};
}

/// The bytes of an FP8 tensor, as floats.
inline std::vector<float> code_bytes(Context& ctx, const TensorView& codes) {
  return to_floats(ctx, codes.reinterpret(DType::u8));
}

inline std::vector<float> code_bytes(const reference::Codes& codes) {
  return {codes.data(), codes.data() + codes.size()};
}

inline reference::Matrix with_columns(const reference::Matrix& matrix, std::int64_t columns) {
  return Eigen::Map<const reference::Matrix>(matrix.data(), matrix.size() / columns, columns);
}

}  // namespace amaxis::test
