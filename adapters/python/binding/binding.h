#pragma once

// The module amaxis._C, which only the package calls. amaxis/_C.pyi lists what it has.

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <vector>

#include "amaxis/core/error.h"
#include "amaxis/torch/internal/autograd.h"
#include "amaxis/torch/internal/handles.h"

namespace amaxis::python {

namespace py = pybind11;
using nn::Tensors;
using OptionalTensor = std::optional<at::Tensor>;
using OptionalTensors = std::vector<OptionalTensor>;

/// Every call that can wait for a layer or run a kernel has this. A thread that holds a layer may
/// need the GIL, for a hook on saved tensors.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

/// None becomes an undefined tensor.
inline Tensors tensors_of(const OptionalTensors& given) {
  Tensors tensors;
  tensors.reserve(given.size());
  for (const OptionalTensor& tensor : given) {
    tensors.push_back(tensor.value_or(at::Tensor()));
  }
  return tensors;
}

/// What `handle` stands for, or null if there is no handle. `kind` names a T for errors.
template <typename T>
std::shared_ptr<T> held(const OptionalTensor& handle, const char* kind) {
  if (!handle) return nullptr;
  std::shared_ptr<T> object = nn::held_by<T>(*handle);
  if (!object) throw Error(std::string("expected ") + kind + ", got something else");
  return object;
}

void bind_functions(py::module_& module);
void bind_layers(py::module_& module);
void bind_step(py::module_& module);

}  // namespace amaxis::python
