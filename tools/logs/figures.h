#pragma once

#include <fmt/core.h>

#include <cmath>
#include <cstdint>
#include <string>
#include <string_view>

namespace amaxis::tools {

/// A share from 0 to 1, to two digits or so and without an exponent at any usual size.
inline std::string percent(double share) {
  if (std::isnan(share)) return "unknown";
  return share >= 0.1 ? fmt::format("{:.0f}%", 100 * share) : fmt::format("{:.2g}%", 100 * share);
}

/// "1 step", "2 steps".
inline std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace amaxis::tools
