#include "report/heat_colours.h"

#include <algorithm>
#include <array>

#include "logs/figures.h"
#include "report/markup.h"

namespace amaxis::tools {
namespace {

// One colour for each power of ten from 1e-6 to 1. Usual shares stay pale, so trouble stands out.
constexpr int kDecades = 6;
constexpr std::array<std::array<double, 3>, kDecades + 1> kRamp = {{{255, 249, 219},
                                                                    {254, 238, 178},
                                                                    {253, 217, 138},
                                                                    {251, 174, 96},
                                                                    {232, 98, 60},
                                                                    {166, 28, 76},
                                                                    {52, 12, 72}}};
constexpr std::string_view kZeroColour = "#f4f6f8";

}  // namespace

std::string share_colour(double share) {
  if (share <= 0) return std::string(kZeroColour);
  const double place = std::clamp<double>(std::log10(share) + kDecades, 0, kDecades);
  const int below = std::min(static_cast<int>(place), kDecades - 1);
  std::string colour = "#";
  for (std::size_t i = 0; i < 3; ++i) {
    const double channel = std::lerp(kRamp[below][i], kRamp[below + 1][i], place - below);
    colour += fmt::format("{:02x}", std::lround(channel));
  }
  return colour;
}

std::string heat_legend(double left) {
  constexpr int kShades = 10;  // to a decade
  constexpr double kShadeWidth = 7, kTop = 4, kHeight = 12;
  std::string content;
  for (int i = 0; i <= kDecades * kShades; ++i) {
    const double share = std::pow(10.0, static_cast<double>(i) / kShades - kDecades);
    const double x = left + i * kShadeWidth;
    content += svg_rect({x, kTop, kShadeWidth, kHeight}, share_colour(share));
    if (i % kShades == 0) content += svg_label(x + kShadeWidth / 2, 31, "middle", percent(share));
  }

  double x = left + kDecades * kShades * kShadeWidth + 50;
  const auto add_key = [&](std::string_view colour, const std::string& name, double width) {
    content += svg_rect({x, kTop, 18, kHeight}, colour);
    content += svg_label(x + 24, kTop + kHeight - 2, "start", name);
    x += width;
  };
  add_key(kZeroColour, "zero", 80);
  add_key(kNotFp8Colour, "not in FP8", 110);
  add_key(kNotFiniteColour, "NaN or infinity", 0);
  return svg(kPageWidth, 44, fmt::format("<g class='cells'>{}</g>", content));
}

}  // namespace amaxis::tools
