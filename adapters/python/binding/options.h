#pragma once

// Python's spellings of the library's options.

#include <string_view>

#include "amaxis/attention/attention.h"
#include "amaxis/ops/swiglu.h"
#include "binding.h"

namespace amaxis::python {

/// The enumerator at the place that `given` has among `names`.
template <typename Enum>
Enum named(std::string_view option, std::string_view given,
           std::initializer_list<std::string_view> names) {
  const auto* const found = std::ranges::find(names, given);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  throw Error(
      c10::str(option, ": expected one of ", c10::Join(", ", names), ", got '", given, "'"));
}

inline Causal causal_named(std::string_view name) {
  return named<Causal>("causal", name, {"none", "top_left", "bottom_right"});
}

inline GateFunction gate_named(std::string_view name) {
  return named<GateFunction>("gate", name, {"silu", "sigmoid", "gelu", "gelu_tanh"});
}

/// One entry of a dict of options, which converts to the type of the field that it initialises.
class Option {
 public:
  Option(const py::dict& options, const char* name) : name_(name), value_(options[name]) {}

  template <typename T>
  T as() const {
    try {
      return value_.cast<T>();
    } catch (const py::cast_error&) {
      throw py::type_error(c10::str(name_, ": cannot be ", py::repr(value_).cast<std::string>()));
    }
  }

  template <typename T>
    requires std::is_arithmetic_v<T>
  operator T() const {
    return as<T>();
  }

 private:
  const char* name_;
  py::object value_;
};

class Options {
 public:
  explicit Options(py::dict entries) : entries_(std::move(entries)) {}

  Option operator[](const char* name) const { return {entries_, name}; }

  /// An entry that is a dict or None.
  std::optional<Options> nested(const char* name) const {
    const auto entries = (*this)[name].as<std::optional<py::dict>>();
    return entries ? std::optional(Options(*entries)) : std::nullopt;
  }

 private:
  py::dict entries_;
};

}  // namespace amaxis::python
