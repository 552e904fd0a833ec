#pragma once

#include "report/axis.h"
#include "report/curve.h"
#include "report/markup.h"

namespace amaxis::tools {

/// Curves over steps, with a grid and labelled axes. What is added later is drawn on top.
class Chart {
 public:
  Chart(double width, double height, const std::string& title, Axis steps, Axis values);

  void add_curve(const Curve& curve, std::string_view colour, std::string_view css_class = "line");

  /// Marks events at the top edge. `steps` rise; those too close to tell apart share a mark.
  void add_marks(const std::vector<double>& steps, std::string_view colour,
                 const std::string& text);

  /// Shows `tooltip`, which is markup, while the pointer is over these steps.
  void add_tooltip(Extent steps, std::string_view tooltip);

  std::string finish() const;

 private:
  double x_of(double step) const { return plot_.left + steps_.fraction(step) * plot_.width; }
  double y_of(double value) const {
    return plot_.bottom() - values_.fraction(value) * plot_.height;
  }

  double width_, height_;
  Box plot_;
  Axis steps_, values_;
  std::string content_;
  std::string marks_;  // go last, so that no other tooltip covers theirs
};

}  // namespace amaxis::tools
