#include <algorithm>

#include "logs/figures.h"
#include "report/axis.h"
#include "report/heat_colours.h"
#include "report/markup.h"
#include "report/sections.h"

namespace amaxis::tools {
namespace {

constexpr double kLabelWidth = 240, kPanelWidth = 294, kPanelGap = 32, kRowHeight = 14;
constexpr double kHeaderHeight = 38;
constexpr std::size_t kLongestLabel = 32;
constexpr std::size_t kRowsInBand = 40;  // the steps are labelled again for each band
// Many layers get fewer columns, so that the page stays light.
constexpr std::size_t kCellsInPanel = 6000, kLeastColumns = 20, kMostColumns = 100;

using Share = double Reading::*;

struct Column {
  std::int64_t first_step, last_step;
};

/// The worst of the readings in a column.
struct Cell {
  void add(const Reading& reading, Share field) {
    used = true;
    finite = finite && reading.finite();
    if (reading.in_fp8()) share = std::fmax(share, reading.*field);
  }
  std::string colour() const {
    if (!finite) return std::string(kNotFiniteColour);
    return std::isnan(share) ? std::string(kNotFp8Colour) : share_colour(share);
  }
  std::string text() const {
    const std::string amount = std::isnan(share) ? "not in FP8" : percent(share);
    return finite ? amount : amount + ", and NaN or infinity";
  }

  bool used = false;
  bool finite = true;
  double share = NAN;
};

std::vector<Column> columns_of(const Log& log) {
  const std::vector<std::int64_t>& steps = log.health_steps;
  const double most = std::clamp(kCellsInPanel / log.layers.size(), kLeastColumns, kMostColumns);
  const auto length = static_cast<std::size_t>(round_up_nicely(std::ceil(steps.size() / most)));
  std::vector<Column> columns;
  for (std::size_t first = 0; first < steps.size(); first += length)
    columns.push_back({steps[first], steps[std::min(first + length, steps.size()) - 1]});
  return columns;
}

// Names differ at both ends, so a long one loses its middle.
std::string shortened(const std::string& name) {
  std::vector<std::size_t> letters;  // where each starts, in UTF-8
  for (std::size_t i = 0; i < name.size(); ++i) {
    if ((name[i] & 0xC0) != 0x80) letters.push_back(i);
  }
  if (letters.size() <= kLongestLabel) return name;
  return name.substr(0, letters[kLongestLabel / 2 - 1]) + "\u2026" +
         name.substr(letters[letters.size() - kLongestLabel / 2]);
}

double panel_left(Role role) {
  return kLabelWidth + static_cast<int>(role) * (kPanelWidth + kPanelGap);
}

std::string header(const std::vector<Column>& columns) {
  const double width = kPanelWidth / columns.size();
  const auto spacing = static_cast<std::size_t>(round_up_nicely(std::ceil(columns.size() / 5.0)));
  std::string content = svg_label(kLabelWidth - 8, 29, "end", "step");
  for (const Role role : kRoles) {
    content += svg_label(panel_left(role), 14, "title", std::string(to_string(role)));
    for (std::size_t i = spacing - 1; i < columns.size(); i += spacing) {
      const double x = panel_left(role) + (i + 0.5) * width;
      content += svg_label(x, 29, "middle", std::to_string(columns[i].last_step));
      content += fmt::format("<path class='frame' d='M{:.1f} 32v5'/>", x);
    }
  }
  return content;
}

std::string cells(const std::vector<Reading>& readings, const std::vector<Column>& columns,
                  Share field, const Box& row) {
  const double width = row.width / columns.size();
  std::string content;
  auto reading = readings.begin();
  for (std::size_t i = 0; i < columns.size(); ++i) {
    const auto [first_step, last_step] = columns[i];
    Cell cell;
    for (; reading != readings.end() && reading->step <= last_step; ++reading)
      cell.add(*reading, field);
    if (!cell.used) continue;
    std::string tooltip = fmt::format("{} at step {}", cell.text(), first_step);
    if (last_step > first_step) tooltip += fmt::format(" to {}", last_step);
    // The overlap keeps rounded edges from leaving a line between two cells.
    const Box box{row.left + i * width, row.top, width + 0.2, row.height};
    content += svg_rect(box, cell.colour(), tooltip);
  }
  return content;
}

std::string band(std::span<const LoggedLayer> layers, const std::vector<Column>& columns,
                 Share field) {
  std::string content = header(columns);
  double top = kHeaderHeight;
  for (const LoggedLayer& layer : layers) {
    content += fmt::format("\n<g class='cells'><title>{}</title>", escaped(layer.name));
    content += svg_label(kLabelWidth - 8, top + kRowHeight - 4, "end name", shortened(layer.name));
    for (const Role role : kRoles) {
      const Box row{panel_left(role), top, kPanelWidth, kRowHeight - 1};
      content += cells(layer[role], columns, field, row);
    }
    content += "</g>";
    top += kRowHeight;
  }
  return svg(kPageWidth, top + 6, content);
}

std::string heat_map(const Log& log, Share field, std::string_view title,
                     std::string_view meaning) {
  const std::vector<Column> columns = columns_of(log);
  const bool merged = columns.size() < log.health_steps.size();
  std::string html =
      fmt::format("<h3>{}</h3><p>{}{}</p>\n{}", title, meaning,
                  merged ? " A cell shows the worst of its steps." : "", heat_legend(kLabelWidth));
  const std::span layers(log.layers);
  for (std::size_t first = 0; first < layers.size(); first += kRowsInBand) {
    const std::size_t rows = std::min(kRowsInBand, layers.size() - first);
    html += band(layers.subspan(first, rows), columns, field);
  }
  return html;
}

}  // namespace

std::string heat_maps(const Log& log) {
  return heat_map(log, &Reading::flushed, "Underflow",
                  "The share of nonzero values that became zero.") +
         heat_map(log, &Reading::saturated, "Saturation", "The share of values that were clipped.");
}

}  // namespace amaxis::tools
