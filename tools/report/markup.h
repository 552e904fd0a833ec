#pragma once

// Pieces of HTML and inline SVG. A parameter called `text` gets escaped.

#include <string>
#include <string_view>

namespace amaxis::tools {

/// The width of a figure that fills the page, in SVG units.
constexpr double kPageWidth = 1200;

struct Box {
  double right() const { return left + width; }
  double bottom() const { return top + height; }

  double left, top, width, height;
};

/// Any bytes as text that is safe in an element or in a quoted attribute.
std::string escaped(const std::string& text);

/// A name from outside, kept from reordering the words around it.
std::string name_markup(const std::string& text);

std::string svg(double width, double height, std::string_view content);
std::string svg_label(double x, double y, std::string_view css_class, const std::string& text);

/// `tooltip` is markup: a heat map escapes a name once for thousands of cells.
std::string svg_rect(const Box& box, std::string_view fill, std::string_view tooltip = {});

/// A sample of a colour, to go before its name.
std::string swatch(std::string_view colour);

}  // namespace amaxis::tools
