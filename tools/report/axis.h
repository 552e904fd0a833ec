#pragma once

#include <cmath>
#include <string>
#include <vector>

namespace amaxis::tools {

/// The least and the most of some values. A NaN changes neither.
struct Extent {
  void add(double value) {
    least = std::fmin(least, value);
    most = std::fmax(most, value);
  }
  bool empty() const { return std::isnan(least); }

  double least = NAN;
  double most = NAN;
};

struct Tick {
  double value;
  std::string label;
};

/// The smallest of 1, 2 or 5 times a power of ten that is at least `value`.
double round_up_nicely(double value);

/// A range with room around its values, and about `ticks` round numbers in it.
class Axis {
 public:
  static Axis steps(Extent extent, int ticks);
  static Axis linear(Extent extent, int ticks);
  /// `extent` is positive, or empty.
  static Axis logarithmic(Extent extent, int ticks);

  /// From 0 to 1. A value outside the range is put at its nearer end.
  double fraction(double value) const;
  const std::vector<Tick>& ticks() const { return ticks_; }

 private:
  Axis(double low, double high, bool log) : low_(low), high_(high), log_(log) {}
  std::vector<double> multiples_of(double spacing) const;

  double low_, high_;  // as powers of ten, if `log_`
  bool log_;
  std::vector<Tick> ticks_;
};

}  // namespace amaxis::tools
