#pragma once

#include <cstddef>
#include <vector>

namespace amaxis::tools {

/// A NaN value leaves a gap in its curve.
struct Point {
  double step;
  double value;
};
using Curve = std::vector<Point>;

/// Cuts a curve into at most `parts`, and keeps the lowest and the highest point of each, so that
/// no spike is lost.
Curve extremes(const Curve& curve, std::size_t parts);

/// The mean of each such part.
Curve means(const Curve& curve, std::size_t parts);

}  // namespace amaxis::tools
