// The module itself, and what needs no tensors of a model: errors, recipes and recording.

#include <pybind11/stl/filesystem.h>
#include <torch/csrc/Exceptions.h>

#include "amaxis/recipe/recipe.h"
#include "amaxis/torch/internal/tape.h"
#include "binding.h"

namespace amaxis::python {
namespace {

void bind_errors(py::module_& module) {
  // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(error);
    } catch (const python_error&) {  // from a hook on saved tensors, as in recomputation
      torch::translate_exception_to_python(error);
    }
  });
  py::register_local_exception<Error>(module, "Error", PyExc_RuntimeError);
}

void bind_recipe(py::module_& module) {
  py::class_<Recipe>(module, "Recipe")
      .def_static("load", &Recipe::load)
      .def_static("parse", &Recipe::parse)
      .def("resolve", [](const Recipe& recipe,
                         std::string_view layer) { return to_json(recipe.resolve(layer)); })
      .def("unmatched_overrides",
           [](const Recipe& recipe, const std::vector<std::string>& layers) {
             return recipe.unmatched_overrides(layers);
           })
      .def("warnings", &Recipe::warnings)
      .def("to_json", &Recipe::to_json);
}

// `again` gives those of the call's tensors that `replay` will get, once the outputs are known.
Tensors record(const py::function& call, std::vector<bool> wanted, bool grad_mode,
               const py::function& again) {
  nn::Recorder recorder(std::move(wanted), grad_mode);
  auto results = call().cast<Tensors>();
  results.push_back(recorder.finish(again(results).cast<Tensors>()));
  return results;
}

}  // namespace
}  // namespace amaxis::python

PYBIND11_MODULE(_C, module) {
  using namespace amaxis::python;
  bind_errors(module);
  bind_recipe(module);
  module.def("record", &record);
  module.def("replay", &amaxis::nn::Recorder::replay, WithoutGil());
  module.def(
      "describe", [](at::Device device) { return amaxis::nn::current_context(device).describe(); },
      "The device and amaxis's kernels for it, in one line.");
  bind_functions(module);
  bind_layers(module);
  bind_step(module);
}
