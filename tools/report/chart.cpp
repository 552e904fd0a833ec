#include "report/chart.h"

#include <fmt/core.h>

#include <utility>

namespace amaxis::tools {
namespace {

constexpr double kLeft = 60, kTop = 28, kRight = 20, kBottom = 36;  // around the plot
constexpr double kMarkWidth = 4, kMarkHeight = 8;

bool has_value(const Curve& curve, std::size_t index) {
  return index < curve.size() && !std::isnan(curve[index].value);
}

}  // namespace

Chart::Chart(double width, double height, const std::string& title, Axis steps, Axis values)
    : width_(width),
      height_(height),
      plot_{kLeft, kTop, width - kLeft - kRight, height - kTop - kBottom},
      steps_(std::move(steps)),
      values_(std::move(values)) {
  std::string grid;
  for (const auto& [step, label] : steps_.ticks()) {
    grid += fmt::format("M{:.0f} {}v{}", x_of(step), plot_.top, plot_.height);
    content_ += svg_label(x_of(step), plot_.bottom() + 15, "middle", label);
  }
  for (const auto& [value, label] : values_.ticks()) {
    grid += fmt::format("M{} {:.0f}h{}", plot_.left, y_of(value), plot_.width);
    content_ += svg_label(plot_.left - 6, y_of(value) + 4, "end", label);
  }
  content_ += fmt::format("<path class='grid' d='{}'/><path class='frame' d='M{} {}v{}h{}'/>", grid,
                          plot_.left, plot_.top, plot_.height, plot_.width);
  content_ += svg_label(plot_.left, 14, "title", title);
  content_ += svg_label(plot_.left + plot_.width / 2, height - 5, "middle", "step");
}

void Chart::add_curve(const Curve& curve, std::string_view colour, std::string_view css_class) {
  std::string path;
  for (std::size_t i = 0; i < curve.size(); ++i) {
    if (!has_value(curve, i)) continue;
    const double x = x_of(curve[i].step);
    const double y = y_of(curve[i].value);
    const bool joined = i > 0 && has_value(curve, i - 1);
    path += fmt::format("{}{:.1f} {:.1f}", joined ? 'L' : 'M', x, y);
    if (joined || has_value(curve, i + 1)) continue;
    content_ += fmt::format("<circle class='{}' cx='{:.1f}' cy='{:.1f}' r='2.5' stroke='{}'/>",
                            css_class, x, y, colour);
  }
  content_ += fmt::format("<path class='{}' stroke='{}' d='{}'/>", css_class, colour, path);
}

void Chart::add_marks(const std::vector<double>& steps, std::string_view colour,
                      const std::string& text) {
  const std::string what = escaped(text);
  for (std::size_t first = 0, end = 0; first < steps.size(); first = end) {
    const double x = x_of(steps[first]);
    while (end < steps.size() && x_of(steps[end]) < x + kMarkWidth)
      ++end;
    std::string tooltip = fmt::format("{} at step {:.0f}", what, steps[first]);
    if (end - first > 1) tooltip += fmt::format(" and {} more", end - first - 1);
    const Box mark{x - kMarkWidth / 2, plot_.top - kMarkHeight, kMarkWidth, kMarkHeight};
    marks_ += svg_rect(mark, colour, tooltip);
  }
}

void Chart::add_tooltip(Extent steps, std::string_view tooltip) {
  const double left = x_of(steps.least - 0.5);
  const Box strip{left, plot_.top, x_of(steps.most + 0.5) - left, plot_.height};
  content_ += svg_rect(strip, "transparent", tooltip);
}

std::string Chart::finish() const {
  return svg(width_, height_, content_ + marks_);
}

}  // namespace amaxis::tools
