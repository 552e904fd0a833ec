#include <algorithm>
#include <set>

#include "logs/figures.h"
#include "report/markup.h"
#include "report/sections.h"

namespace amaxis::tools {
namespace {

constexpr std::string_view kUnknown = "&ndash;";

std::optional<double> last_loss(const Log& log) {
  const LoggedStep& last = log.steps.back();
  return last.has_loss ? std::optional(last.loss) : std::nullopt;
}

std::string loss_text(std::optional<double> loss) {
  if (!loss) return std::string(kUnknown);
  return std::isnan(*loss) ? "not finite" : fmt::format("{:#.5g}", *loss);
}

// Such as "24 delayed, 1 none".
std::string scalings_text(const Log& log) {
  if (!log.recipe || log.layers.empty()) return std::string(kUnknown);
  std::multiset<Scaling> scalings;
  for (const LoggedLayer& layer : log.layers)
    scalings.insert(log.recipe->resolve(layer.name).scaling);

  std::string text;
  for (auto next = scalings.begin(); next != scalings.end(); next = scalings.upper_bound(*next)) {
    if (!text.empty()) text += ", ";
    text += fmt::format("{} {}", scalings.count(*next), to_string(*next));
  }
  if (log.recipe_since > log.health_steps.front()) {
    text += fmt::format(" (from step {})", log.recipe_since);
  }
  return text;
}

std::string median_speed_text(const Log& log) {
  std::vector<double> speeds;
  for (const LoggedStep& step : log.steps) {
    if (!std::isnan(step.tokens_per_second)) speeds.push_back(step.tokens_per_second);
  }
  if (speeds.empty()) return std::string(kUnknown);
  const auto middle = speeds.begin() + std::ssize(speeds) / 2;
  std::ranges::nth_element(speeds, middle);
  return fmt::format("{:.0f}", *middle);
}

std::string row(const Log& log, std::string_view colour) {
  std::string steps = fmt::format("{} to {}", log.steps.front().step, log.steps.back().step);
  if (log.cut_line > 0) steps += fmt::format(" (line {} is cut off)", log.cut_line);
  return fmt::format("<tr><td>{}{}<td>{}<td>{}<td>{}<td>{}<td>{}<td>{}</tr>\n", swatch(colour),
                     name_markup(log.name), scalings_text(log), steps,
                     std::ranges::count_if(log.steps, &LoggedStep::skipped),
                     loss_text(last_loss(log)), loss_text(log.validation_loss),
                     median_speed_text(log));
}

}  // namespace

std::string runs_table(std::span<const Log> logs) {
  std::string html =
      "<table><tr><th>Run<th>Layers by scaling<th>Steps<th>Skipped<th>Last loss"
      "<th>Validation loss<th>Median tokens/s</tr>\n";
  for (std::size_t run = 0; run < logs.size(); ++run)
    html += row(logs[run], run_colour(run));
  return html + "</table>\n";
}

}  // namespace amaxis::tools
