#pragma once

// What a `TrainingLog` wrote. A number that was logged as null is a NaN here.

#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "amaxis/recipe/recipe.h"

namespace amaxis::tools {

struct LoggedStep {
  bool is_not_finite() const { return skipped || (has_loss && std::isnan(loss)); }

  std::int64_t step;
  double loss;
  double tokens_per_second;
  bool skipped;
  double gradient_norm = NAN;
  double validation_loss = NAN;
  bool has_loss = true;
};

/// The health of one layer's role at one step.
struct Reading {
  bool in_fp8() const { return !std::isnan(limit); }
  bool finite() const { return nans == 0 && infinities == 0; }
  /// `limit` is then the largest, and an expert may clip far below it.
  bool has_several_limits() const { return experts > 1; }

  std::int64_t step;
  double amax;
  double scale;
  double limit;  // where clipping starts
  double saturated;
  double flushed;
  double error;
  std::int64_t nans;
  std::int64_t infinities;
  std::int64_t experts = 0;
};

struct LoggedLayer {
  const std::vector<Reading>& operator[](Role role) const {
    return roles[static_cast<std::size_t>(role)];
  }

  std::string name;
  std::array<std::vector<Reading>, std::size(kRoles)> roles{};
};

struct LoadReading {
  std::int64_t step;
  std::vector<std::int64_t> rows;  // of each expert
};

/// A mixture of experts. It has a reading or more, all with the same number of experts, above 0.
struct LoggedLoads {
  std::string name;
  std::vector<LoadReading> readings{};
};

/// Every list of steps or readings rises strictly by step.
struct Log {
  std::string name;               // the path, safe to print
  std::vector<LoggedStep> steps;  // never empty
  std::vector<std::int64_t> health_steps;
  std::vector<LoggedLayer> layers;  // in the order in which they first appear
  std::vector<LoggedLoads> loads;   // likewise
  std::optional<double> validation_loss;
  std::optional<Recipe> recipe;   // the last one
  std::int64_t recipe_since = 0;  // the step from which no other recipe was logged
  std::int64_t cut_line = 0;      // the last line's number, if it was cut off and left out
};

/// Errors name the file, the line and the cause. A cut last line gets a note on standard error.
Log read_log(const std::string& path);

}  // namespace amaxis::tools
