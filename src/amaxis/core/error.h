#pragma once

#include <stdexcept>

namespace amaxis {

/// The one exception type. Its message names the layer or operator, the argument, what was
/// expected and what came. A call that refuses its arguments has changed no state.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace amaxis
