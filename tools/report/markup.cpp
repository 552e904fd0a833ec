#include "report/markup.h"

#include <fmt/core.h>

#include "printable.h"

namespace amaxis::tools {

std::string escaped(const std::string& text) {
  std::string safe;
  for (const char letter : printable(text)) {
    switch (letter) {
      case '&': safe += "&amp;"; break;
      case '<': safe += "&lt;"; break;
      case '>': safe += "&gt;"; break;
      case '"': safe += "&quot;"; break;
      case '\'': safe += "&#39;"; break;
      default: safe += letter;
    }
  }
  return safe;
}

std::string name_markup(const std::string& text) {
  return fmt::format("<bdi>{}</bdi>", escaped(text));
}

std::string svg(double width, double height, std::string_view content) {
  return fmt::format("<svg viewBox='0 0 {:g} {:g}'>{}</svg>\n", width, height, content);
}

std::string svg_label(double x, double y, std::string_view css_class, const std::string& text) {
  return fmt::format("<text x='{:.0f}' y='{:.0f}' class='{}'>{}</text>", x, y, css_class,
                     escaped(text));
}

std::string svg_rect(const Box& box, std::string_view fill, std::string_view tooltip) {
  const std::string start =
      fmt::format("<rect x='{:.1f}' y='{:.0f}' width='{:.1f}' height='{:.0f}' fill='{}'", box.left,
                  box.top, box.width, box.height, fill);
  return tooltip.empty() ? start + "/>"
                         : fmt::format("{}><title>{}</title></rect>", start, tooltip);
}

std::string swatch(std::string_view colour) {
  return fmt::format("<i style='background:{}'></i>", colour);
}

}  // namespace amaxis::tools
