#include "report/axis.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>

namespace amaxis::tools {

double round_up_nicely(double value) {
  const double decade = std::pow(10.0, std::floor(std::log10(value)));
  for (const double factor : {1.0, 2.0, 5.0}) {
    if (factor * decade >= value) return factor * decade;
  }
  return 10 * decade;
}

Axis Axis::steps(Extent extent, int ticks) {
  const double room = extent.least == extent.most ? 1.0 : (extent.most - extent.least) / 100;
  Axis axis(extent.least - room, extent.most + room, false);
  const double spacing = std::max(1.0, round_up_nicely((axis.high_ - axis.low_) / ticks));
  for (const double step : axis.multiples_of(spacing))
    axis.ticks_.push_back({step, fmt::format("{:.0f}", step)});
  return axis;
}

Axis Axis::linear(Extent extent, int ticks) {
  if (extent.empty()) extent = {0, 1};
  // A flat curve needs a range too, and one whose ticks differ in their first digits.
  const double least_room = std::max(std::abs(extent.most) / 1000, 1e-6);
  const double room = std::max((extent.most - extent.least) / 20, least_room);
  Axis axis(extent.least - room, extent.most + room, false);
  for (const double value : axis.multiples_of(round_up_nicely((axis.high_ - axis.low_) / ticks)))
    axis.ticks_.push_back({value, fmt::format("{:g}", value)});
  return axis;
}

Axis Axis::logarithmic(Extent extent, int ticks) {
  constexpr double kRoom = 0.36;  // decades; twice this always holds two of 1, 2, 5, 10
  if (extent.empty()) extent = {1, 1};
  Axis axis(std::log10(extent.least) - kRoom, std::log10(extent.most) + kRoom, true);
  const auto add = [&](double value) {
    axis.ticks_.push_back({value, fmt::format("{:g}", value)});
  };

  const double decades = axis.high_ - axis.low_;
  if (decades > 2) {
    for (const double power : axis.multiples_of(std::ceil(decades / ticks)))
      add(std::pow(10.0, power));
    return axis;
  }
  for (int power = std::floor(axis.low_); power <= axis.high_; ++power) {
    for (const double factor : {1.0, 2.0, 5.0}) {
      const double place = power + std::log10(factor);
      if (place >= axis.low_ && place <= axis.high_) add(factor * std::pow(10.0, power));
    }
  }
  return axis;
}

double Axis::fraction(double value) const {
  if (log_ && value <= 0) return 0;
  const double place = log_ ? std::log10(value) : value;
  return std::clamp((place - low_) / (high_ - low_), 0.0, 1.0);
}

std::vector<double> Axis::multiples_of(double spacing) const {
  std::vector<double> values;
  const auto last = static_cast<std::int64_t>(std::floor(high_ / spacing));
  for (auto i = static_cast<std::int64_t>(std::ceil(low_ / spacing)); i <= last; ++i)
    values.push_back(i * spacing);
  return values;
}

}  // namespace amaxis::tools
