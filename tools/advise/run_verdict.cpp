#include "advise/run_verdict.h"

#include <fmt/core.h>

#include <algorithm>
#include <span>

#include "advise/thresholds.h"
#include "amaxis/core/error.h"

namespace amaxis::tools {
namespace {

constexpr const char* kLowerTheRate = "Lower the learning rate, or check the data.\n";
constexpr const char* kAskWithBaseline =
    "To be sure, train with \"scaling\": \"none\" and give that log as --baseline.\n";

// The first step that is known to have run under the last recipe.
std::int64_t first_judged_step(const Log& log) {
  const bool changed = !log.health_steps.empty() && log.recipe_since > log.health_steps.front();
  return changed ? log.recipe_since : 0;
}

double median_loss(std::span<const LoggedStep> steps) {
  std::vector<double> losses;
  for (const LoggedStep& step : steps)
    losses.push_back(step.loss);
  const auto middle = losses.begin() + std::ssize(losses) / 2;
  std::ranges::nth_element(losses, middle);
  return *middle;
}

// A phrase, or empty. Medians of stretches keep one hard batch from counting.
std::string find_climbing_loss(const Log& log) {
  const std::int64_t since = first_judged_step(log);
  std::vector<LoggedStep> steps;
  for (const LoggedStep& step : log.steps) {
    if (step.step >= since && step.loss > 0) steps.push_back(step);
  }
  const std::size_t stretch = std::clamp<std::size_t>(steps.size() / 100, 3, 51);
  double lowest = INFINITY;
  for (std::size_t begin = 0; begin + stretch <= steps.size(); ++begin) {
    const double loss = median_loss(std::span(steps).subspan(begin, stretch));
    lowest = std::min(lowest, loss);
    if (loss >= kLossClimb * lowest && loss >= (lowest + steps.front().loss) / 2) {
      return fmt::format("the loss climbed from {:.3g} to {:.3g} by step {}", lowest, loss,
                         steps[begin + stretch / 2].step);
    }
  }
  return "";
}

// A phrase, or empty.
std::string find_runaway_inputs(const Log& log) {
  const std::int64_t start = *std::ranges::lower_bound(log.health_steps, log.recipe_since);
  double at_start = 0;
  double largest = 0;
  for (const LoggedLayer& layer : log.layers) {
    for (const Reading& reading : layer[Role::input]) {
      if (reading.step == start) at_start = std::max(at_start, reading.amax);
      if (reading.step >= start) largest = std::max(largest, reading.amax);
    }
  }
  if (at_start == 0 || largest < kInputGrowth * at_start) return "";
  return fmt::format("the largest input of any layer grew from {:.3g} to {:.3g}", at_start,
                     largest);
}

// The median losses of the run and the baseline, over the last tenth of the steps that both have.
std::pair<double, double> closing_losses(const Log& log, const Log& baseline) {
  const std::int64_t since = first_judged_step(log);
  std::vector<LoggedStep> own;
  std::vector<LoggedStep> other;
  const auto ordered = [](LoggedStep step) {
    if (std::isnan(step.loss)) step.loss = INFINITY;
    return step;
  };
  for (const LoggedStep& step : log.steps) {
    const auto twin = std::ranges::lower_bound(baseline.steps, step.step, {}, &LoggedStep::step);
    if (step.step < since || twin == baseline.steps.end() || twin->step != step.step) continue;
    if (!step.has_loss || !twin->has_loss) {
      throw Error(fmt::format("--baseline: {} has no loss at step {}",
                              step.has_loss ? baseline.name : log.name, step.step));
    }
    own.push_back(ordered(step));
    other.push_back(ordered(*twin));
  }
  if (own.empty() || own.back().step != log.steps.back().step) {
    throw Error(fmt::format("--baseline: {} has no step {}, the last of {}", baseline.name,
                            log.steps.back().step, log.name));
  }
  const std::size_t count = (own.size() + 9) / 10;
  return {median_loss(std::span(own).last(count)), median_loss(std::span(other).last(count))};
}

RunVerdict compare_with_baseline(const Log& log, const Log& baseline) {
  const auto [own, other] = closing_losses(log, baseline);
  if (const std::string climb = find_climbing_loss(baseline); !climb.empty()) {
    return {fmt::format("FP8 is not the cause: in {} too, {}.\n{}", baseline.name, climb,
                        kLowerTheRate),
            true};
  }
  const std::string losses =
      fmt::format("the loss ends at {:.4g}, and at {:.4g} in {}.\n", own, other, baseline.name);
  if (own > other + kBaselineGap * std::abs(other)) return {"FP8 costs this run: " + losses};
  return {"FP8 is not the cause of any trouble: " + losses, true};
}

// A sentence, or empty, for trouble in so many layers that the model's own values must be at fault.
std::string find_sign_of_instability(const Log& log, const std::string& climb,
                                     const TroubleCount& count) {
  if (!count.is_widespread()) return "";
  const std::string sign = climb.empty() ? find_runaway_inputs(log) : climb;
  if (!sign.empty()) {
    return fmt::format("The run itself is unstable: {}, and {} clip or underflow at once.", sign,
                       count.describe());
  }
  if (count.is_severe_in_many()) {
    return fmt::format("{} clip or underflow at once, many severely, as in an unstable run.",
                       count.describe());
  }
  if (count.survives_block_scaling()) {
    return fmt::format("Even with a scale for each block, {} clip or underflow.", count.describe());
  }
  return "";
}

}  // namespace

void TroubleCount::add(const Diagnosis& diagnosis, const LayerRecipe& settings) {
  if (settings.scaling == Scaling::none) return;
  ++in_fp8_;
  const bool settings_explain_it =
      diagnosis.suffers_at_unit_scale || settings.margin > kOrdinaryMargin ||
      (settings.scaling == Scaling::delayed && settings.scaling_interval > 1) ||
      (settings.formats.grad == DType::e4m3 && diagnosis.underflowing == std::vector{Role::grad});
  if (diagnosis.evidence.empty() || settings_explain_it) return;
  ++troubled_;
  if (diagnosis.underflows_severely) ++severe_;
  if (settings.scaling == Scaling::block || settings.scaling == Scaling::mxfp8) {
    ++troubled_in_blocks_;
  }
}

bool TroubleCount::is_many(std::int64_t layers) const {
  return layers >= kWidespreadLayers && static_cast<double>(layers) >= kWidespreadShare * in_fp8_;
}

std::string TroubleCount::describe() const {
  return fmt::format("{} of {} FP8 layers", troubled_, in_fp8_);
}

RunVerdict judge_run(const Log& log, const std::optional<Log>& baseline, bool has_trouble,
                     const TroubleCount& count) {
  if (baseline) return compare_with_baseline(log, *baseline);
  const std::string climb = find_climbing_loss(log);
  if (const std::string sign = find_sign_of_instability(log, climb, count); !sign.empty()) {
    return {fmt::format("{}\nSo FP8 is probably not the cause. {}{}", sign, kLowerTheRate,
                        kAskWithBaseline),
            true};
  }
  if (climb.empty()) return {};
  if (!has_trouble) {
    return {
        fmt::format("The run is unstable: {}.\nNo reading explains that, so FP8 is probably "
                    "not the cause. {}",
                    climb, kLowerTheRate)};
  }
  return {fmt::format("The run is unstable: {}. FP8 may not be the cause.\n{}", climb,
                      kAskWithBaseline)};
}

}  // namespace amaxis::tools
