#include <fmt/core.h>

#include <algorithm>

#include "report/chart.h"
#include "report/sections.h"

namespace amaxis::tools {
namespace {

constexpr double kHeight = 340;
constexpr std::size_t kParts = 500;  // of a curve: about one for each pixel
constexpr double kTooltips = 100;
constexpr double kLogRatio = 20;  // a wider range of losses would flatten a linear axis

Curve loss_curve(const Log& log) {
  Curve curve;
  for (const LoggedStep& step : log.steps)
    curve.push_back({static_cast<double>(step.step), step.loss});
  return curve;
}

// At the steps that both have.
Curve difference(const Curve& curve, const Curve& base) {
  Curve result;
  for (const Point& point : curve) {
    const auto same = std::ranges::lower_bound(base, point.step, {}, &Point::step);
    if (same == base.end() || same->step != point.step) continue;
    result.push_back({point.step, point.value - same->value});
  }
  return result;
}

Extent extent_of(const std::vector<Curve>& curves, double Point::* field) {
  Extent extent;
  for (const Curve& curve : curves) {
    for (const Point& point : curve)
      extent.add(point.*field);
  }
  return extent;
}

// Noise would turn a long run into a band that hides the others, so it goes faint behind the means.
void add_curves(Chart& chart, const std::vector<Curve>& curves) {
  for (std::size_t run = 0; run < curves.size(); ++run) {
    if (curves[run].size() <= kParts) continue;
    chart.add_curve(extremes(curves[run], kParts), run_colour(run), "faint");
  }
  for (std::size_t run = 0; run < curves.size(); ++run)
    chart.add_curve(means(curves[run], kParts), run_colour(run));
}

std::string range_text(const Curve& curve, Extent steps) {
  Extent values;
  auto point = std::ranges::lower_bound(curve, steps.least, {}, &Point::step);
  for (; point != curve.end() && point->step <= steps.most; ++point)
    values.add(point->value);
  if (values.empty()) return "none";
  if (values.least == values.most) return fmt::format("{:.5g}", values.most);
  return fmt::format("{:.5g} to {:.5g}", values.least, values.most);
}

void add_tooltips(Chart& chart, std::span<const Log> logs, const std::vector<Curve>& curves,
                  Extent steps) {
  const double length = std::ceil((steps.most - steps.least + 1) / kTooltips);
  for (int i = 0; steps.least + i * length <= steps.most; ++i) {
    const double first = steps.least + i * length;
    const Extent strip{first, std::min(first + length - 1, steps.most)};
    std::string tooltip = fmt::format("step {:.0f}", strip.least);
    if (strip.most > strip.least) tooltip += fmt::format(" to {:.0f}", strip.most);
    for (std::size_t run = 0; run < logs.size(); ++run)
      tooltip += fmt::format("\n{}: {}", escaped(logs[run].name), range_text(curves[run], strip));
    chart.add_tooltip(strip, tooltip);
  }
}

// Returns whether there were any.
bool mark_bad_steps(Chart& chart, std::span<const Log> logs) {
  bool any = false;
  for (std::size_t run = 0; run < logs.size(); ++run) {
    std::vector<double> steps;
    for (const LoggedStep& step : logs[run].steps) {
      if (step.is_not_finite()) steps.push_back(static_cast<double>(step.step));
    }
    chart.add_marks(steps, run_colour(run), logs[run].name + ": skipped or not finite");
    any = any || !steps.empty();
  }
  return any;
}

// Recipes differ by far less than the loss falls, so their curves alone lie on one another.
std::string difference_chart(std::span<const Log> logs, const std::vector<Curve>& losses) {
  std::vector<Curve> curves;
  curves.reserve(losses.size());
  for (const Curve& curve : losses)
    curves.push_back(difference(curve, losses.front()));
  const Extent steps = extent_of(losses, &Point::step);
  Chart chart(kPageWidth / 2, kHeight, "Loss minus the first run's", Axis::steps(steps, 8),
              Axis::linear(extent_of(curves, &Point::value), 8));
  add_curves(chart, curves);
  add_tooltips(chart, logs, curves, steps);
  return chart.finish();
}

// A figure that a step may lack. There is no chart if all do.
std::string figure_chart(std::span<const Log> logs, Extent steps, const std::string& title,
                         double LoggedStep::* figure) {
  std::vector<Curve> curves(logs.size());
  for (std::size_t run = 0; run < logs.size(); ++run) {
    for (const LoggedStep& step : logs[run].steps) {
      if (std::isnan(step.*figure)) continue;
      curves[run].push_back({static_cast<double>(step.step), step.*figure});
    }
  }
  const Extent values = extent_of(curves, &Point::value);
  if (values.empty()) return "";
  const bool wide = values.least > 0 && values.most > kLogRatio * values.least;
  Chart chart(kPageWidth, kHeight / 2, wide ? title + " (log scale)" : title, Axis::steps(steps, 8),
              wide ? Axis::logarithmic(values, 4) : Axis::linear(values, 4));
  for (std::size_t run = 0; run < logs.size(); ++run) {
    if (curves[run].empty()) continue;
    chart.add_curve(extremes(curves[run], kParts), run_colour(run), "line figure");
  }
  add_tooltips(chart, logs, curves, steps);
  return chart.finish();
}

}  // namespace

std::string loss_charts(std::span<const Log> logs) {
  std::vector<Curve> losses;
  for (const Log& log : logs)
    losses.push_back(loss_curve(log));
  const Extent steps = extent_of(losses, &Point::step);
  const Extent values = extent_of(losses, &Point::value);
  const bool wide = values.least > 0 && values.most > kLogRatio * values.least;
  const bool several = logs.size() > 1;

  Chart chart(several ? kPageWidth / 2 : kPageWidth, kHeight,
              wide ? "Training loss (log scale)" : "Training loss", Axis::steps(steps, 8),
              wide ? Axis::logarithmic(values, 8) : Axis::linear(values, 8));
  add_curves(chart, losses);
  add_tooltips(chart, logs, losses, steps);

  std::string notes;
  if (mark_bad_steps(chart, logs)) {
    notes += "Marks above the plot are steps that were skipped, or whose loss was not finite. ";
  }
  if (std::ranges::any_of(losses, [](const Curve& curve) { return curve.size() > kParts; })) {
    notes += "A long run is drawn as means, with its highest and lowest losses faint behind them.";
  }
  return fmt::format(
      "<div class='row'>{}{}</div><p>{}</p>\n{}{}", chart.finish(),
      several ? difference_chart(logs, losses) : "", notes,
      figure_chart(logs, steps, "Validation loss by step", &LoggedStep::validation_loss),
      figure_chart(logs, steps, "Gradient norm", &LoggedStep::gradient_norm));
}

}  // namespace amaxis::tools
