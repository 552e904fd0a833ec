// What follows the backward pass: the hooks, the log and the export.

#include <pybind11/stl/filesystem.h>

#include "amaxis/fp8/export_model.h"
#include "amaxis/optim_hooks/training_log.h"
#include "amaxis/torch/internal/loan.h"
#include "amaxis/torch/step_hooks.h"
#include "layers.h"

namespace amaxis::python {
namespace {

// `all_reduce(values, takes_max)` works in place, and is None for one rank.
RankGroup ranks_of(const py::object& all_reduce) {
  if (all_reduce.is_none()) return {};
  return RankGroup([all_reduce](Context& ctx, const TensorView& values, Reduction reduction) {
    const Device own = ctx.device();
    const at::Device device =
        own.is_cuda() ? at::Device(at::kCUDA, static_cast<at::DeviceIndex>(own.index())) : at::kCPU;
    const at::Tensor tensor = at::from_blob(values.data(), {values.elements()},
                                            at::TensorOptions(device).dtype(at::kFloat));
    const py::gil_scoped_acquire with_gil;
    all_reduce(tensor, reduction == Reduction::max);
  });
}

struct Hooks {
  std::vector<std::shared_ptr<Core>> cores;
  RankGroup ranks;
  nn::StepHooks hooks;
  bool measures_health = false;
};

std::unique_ptr<Hooks> make_hooks(const std::vector<std::shared_ptr<Core>>& cores,
                                  at::Device device, const py::object& all_reduce) {
  const RankGroup ranks = ranks_of(all_reduce);
  std::vector<std::shared_ptr<nn::LayerOwner>> owners;
  owners.reserve(cores.size());
  for (const std::shared_ptr<Core>& core : cores) {
    owners.push_back(core->any.owner);
  }
  const py::gil_scoped_release without_gil;
  return std::make_unique<Hooks>(Hooks{cores, ranks, nn::StepHooks(owners, device, {{ranks}})});
}

std::pair<float, bool> before_step(Hooks& self, const Tensors& gradients,
                                   const Tensors& counted_elsewhere, float clip) {
  const StepCheck::Values verdict =
      self.hooks.before_step(gradients, {.clip = clip, .group = self.ranks}, counted_elsewhere);
  return {verdict.norm, verdict.skip};
}

void after_step(Hooks& self) {
  for (const std::shared_ptr<Core>& core : self.cores) {
    nn::Loan::end_step(*core->any.owner);
    core->steps_without_hooks = 0;
  }
  self.hooks.after_step();
}

void measure_health(Hooks& self, std::int64_t every) {
  self.hooks.core().measure_health(self.hooks.context(), every);
  self.measures_health = every > 0;
}

void log_step(TrainingLog& log, Hooks& self, std::int64_t step, std::optional<double> loss,
              std::optional<double> tokens_per_second, double gradient_norm, bool skipped) {
  log.add_step({.step = step,
                .loss = loss.value_or(0),
                .tokens_per_second = tokens_per_second,
                .gradient_norm = gradient_norm,
                .skipped = skipped,
                .health = self.measures_health ? self.hooks.core().wait_for_health() : std::nullopt,
                .has_loss = loss.has_value()});
}

using Names = std::vector<std::string>;

std::tuple<int, Names, Names> run_export(const std::filesystem::path& folder,
                                         const std::map<std::string, at::Tensor>& weights,
                                         std::string_view config, int block_size,
                                         const Names& layers, const Names& keep) {
  std::map<std::string, TensorView> views;
  for (const auto& [name, tensor] : weights) {
    views[name] = nn::view_of(tensor);
  }
  const ExportReport report = export_model(nn::current_context(at::kCPU), folder, views, config,
                                           {block_size, layers, keep});
  return {report.block_size, report.quantized, report.skipped};
}

}  // namespace

void bind_step(py::module_& module) {
  py::class_<Hooks>(module, "Hooks")
      .def(py::init(&make_hooks))
      .def("before_step", &before_step, WithoutGil())
      .def("after_step", &after_step, WithoutGil())
      .def("measure_health", &measure_health, WithoutGil());
  py::class_<TrainingLog>(module, "Log")
      .def(py::init([](const std::filesystem::path& path, const Recipe& recipe,
                       std::optional<std::int64_t> resume_after) {
        return TrainingLog(path, recipe, {resume_after});
      }))
      .def("add_step", &log_step, WithoutGil())
      .def("add_validation_loss", &TrainingLog::add_validation_loss);
  module.def("export_model", &run_export, WithoutGil());
}

}  // namespace amaxis::python
