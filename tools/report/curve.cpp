#include "report/curve.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace amaxis::tools {
namespace {

using Part = std::span<const Point>;

std::vector<Part> split(Part points, std::size_t parts) {
  const std::size_t length = (points.size() + parts - 1) / parts;
  std::vector<Part> result;
  for (std::size_t first = 0; first < points.size(); first += length)
    result.push_back(points.subspan(first, std::min(length, points.size() - first)));
  return result;
}

}  // namespace

Curve extremes(const Curve& curve, std::size_t parts) {
  Curve kept;
  for (const Part part : split(curve, parts)) {
    const Point* low = part.data();
    const Point* high = part.data();
    for (const Point& point : part) {
      if (std::isnan(low->value) || point.value < low->value) low = &point;
      if (std::isnan(high->value) || point.value > high->value) high = &point;
    }
    kept.push_back(*std::min(low, high));
    if (low != high) kept.push_back(*std::max(low, high));
  }
  return kept;
}

Curve means(const Curve& curve, std::size_t parts) {
  Curve result;
  for (const Part part : split(curve, parts)) {
    double sum = 0;
    int count = 0;
    for (const Point& point : part) {
      if (std::isnan(point.value)) continue;
      sum += point.value;
      ++count;
    }
    result.push_back({(part.front().step + part.back().step) / 2, count > 0 ? sum / count : NAN});
  }
  return result;
}

}  // namespace amaxis::tools
