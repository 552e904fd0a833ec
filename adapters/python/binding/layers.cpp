// Calls of a Python module, on the parameters that it lends.

#include "layers.h"

#include <atomic>

#include "amaxis/torch/internal/loan.h"
#include "amaxis/torch/torch.h"

namespace amaxis::python {
namespace {

constexpr std::int64_t kStepsBeforeWarning = 16;

// Of all optimizers, since a fused one leaves its parameters' versions as they are.
std::atomic<std::int64_t> optimizer_steps = 0;

using Shapes = std::vector<std::optional<std::vector<std::int64_t>>>;

template <typename Impl>
Impl& module_of(const Core& core) {
  return dynamic_cast<Impl&>(*core.any.module);
}

// The names and first values of a new module's parameters, in the order in which they are lent.
std::vector<std::optional<std::pair<std::string, at::Tensor>>> take_parameters(Core& core) {
  std::vector<std::optional<std::pair<std::string, at::Tensor>>> taken;
  for (const at::Tensor& weight : core.any.owner->weights()) {
    taken.emplace_back();
    for (const auto& entry : core.any.module->named_parameters()) {
      if (!weight.defined() || !entry.value().is_same(weight)) continue;
      taken.back().emplace(entry.key(), weight.variable_data());
      weight.set_data(at::empty({weight.size(0), 0}, weight.options()));  // a Linear reads its rows
    }
  }
  return taken;
}

// Sharded parameters and those on the meta device have no memory to lend, and a layer that is only
// made, or reset, reads none.
nn::Loan stand_ins(const Core& core, const Shapes& shapes, at::Device device) {
  Tensors weights;
  for (const auto& shape : shapes) {
    const auto options = at::TensorOptions(device).dtype(at::kBFloat16);
    weights.push_back(shape ? at::empty(*shape, options) : at::Tensor());
  }
  return {{.owner = core.any.owner, .is_transient = true}, weights};
}

void prepare(Core& core, const Shapes& shapes, at::Device device) {
  core.state.follow_saved_tensor();
  if (core.state.is_made_on(device)) return;
  const nn::Loan loan = stand_ins(core, shapes, device);
  core.any.owner->layer();
}

void reset_state(Core& core, const Shapes& shapes, at::Device device) {
  const nn::Loan loan = stand_ins(core, shapes, device);
  core.state.reset();
}

py::dict read_state(Core& core) {
  std::vector<SavedLayer> layers;
  {
    const py::gil_scoped_release without_gil;
    layers = core.state.read();
  }
  py::dict by_name;
  for (const SavedLayer& layer : layers) {
    const ScalingSnapshot& state = layer.state;
    by_name[py::str(layer.name)] =
        py::make_tuple(to_json(layer.recipe), state.step, state.scales, state.primed);
  }
  return by_name;
}

// A cast serves only the training passes of one step under hooks. Nothing tells when other code
// edits `.data`, as it does to merge LoRA's adapters or to average weights.
void follow_steps(Core& core, bool training) {
  nn::LayerUse& use = *nn::LayerUse::of(*core.any.owner);
  const std::int64_t steps = optimizer_steps;
  const bool has_stepped = std::exchange(core.optimizer_steps, steps) != steps;
  const bool trains = training && nn::in_grad_mode();
  const bool goes_on_training = std::exchange(core.was_training, trains) && trains;
  if (has_stepped || !goes_on_training || use.hooks.expired()) use.needs_rebind = true;
  if (has_stepped && use.has_trained) ++core.steps_without_hooks;
}

// True once, when optimizers keep stepping while nothing advances a layer's delayed scales.
bool has_just_missed_hooks(Core& core) {
  if (core.steps_without_hooks != kStepsBeforeWarning) return false;
  ++core.steps_without_hooks;
  return std::ranges::any_of(core.state.read(), [](const SavedLayer& layer) {
    return layer.recipe.scaling == Scaling::delayed;
  });
}

// `inputs` are x and the parameters. `codes` is empty, or has an entry for each parameter.
template <typename Call>
Tensors on_loan(const OptionalTensors& inputs, const OptionalTensors& codes,
                const at::Tensor& handle, bool is_transient, bool training, const Call& call) {
  at::Tensor result;
  bool warns = false;
  {
    const py::gil_scoped_release without_gil;
    const std::shared_ptr<Core> core = held<Core>(handle, "a layer");
    core->state.follow_saved_tensor();
    const Tensors given = tensors_of(inputs);
    const nn::Loan loan({core->any.owner, tensors_of(codes), is_transient},
                        {given.begin() + 1, given.end()});
    core->any.module->train(training);
    follow_steps(*core, training);
    result = call(*core, given.front());
    loan.remember();
    core->has_run = true;
    warns = has_just_missed_hooks(*core);
  }
  const char* const warning =
      "amaxis: an optimizer has taken 16 steps, and the delayed scales have not advanced; "
      "step through amaxis.StepHooks, or pass amaxis.trainer.StepHooksCallback to a Trainer";
  if (warns && PyErr_WarnEx(PyExc_RuntimeWarning, warning, 1) != 0) throw py::error_already_set();
  return {result};
}

Tensors run_forward(const OptionalTensors& inputs, const OptionalTensors& codes,
                    const at::Tensor& handle, bool is_transient, bool training,
                    const OptionalTensor& structure) {
  return on_loan(inputs, codes, handle, is_transient, training,
                 [&](Core& core, const at::Tensor& x) {
                   return core.any.forward(x, structure.value_or(at::Tensor()));
                 });
}

Tensors run_head(const OptionalTensors& inputs, const at::Tensor& handle, bool is_transient,
                 bool training, const at::Tensor& targets, const OptionalTensor& token_weights,
                 std::optional<float> scale, std::int64_t ignore_index, float softcap,
                 float z_loss) {
  return on_loan(inputs, {}, handle, is_transient, training, [&](Core& core, const at::Tensor& x) {
    const TensorView weights = nn::view_of(token_weights.value_or(at::Tensor()));
    return module_of<nn::LinearCrossEntropyImpl>(core).forward(
        x, targets, {scale, ignore_index, softcap, z_loss, weights});
  });
}

void cast_shard(Core& core, std::size_t projection, const at::Tensor& rows, const at::Tensor& amax,
                const at::Tensor& codes) {
  const std::scoped_lock lock(nn::LayerUse::of(*core.any.owner)->mutex);
  Linear& linear = *core.any.owner->layer()->linears().at(projection);
  linear.cast_shard(nn::current_context(rows.device()), nn::view_of(rows), nn::view_of(amax),
                    nn::view_of(codes));
}

}  // namespace

void bind_layers(py::module_& module) {
  py::class_<Core, std::shared_ptr<Core>>(module, "Core")
      .def(py::init([](std::string_view kind, const Recipe& recipe, const std::string& name,
                       const py::dict& options) {
        return std::make_shared<Core>(make_module(kind, recipe, name, Options(options)));
      }))
      .def_readonly("has_run", &Core::has_run)
      .def("handle", [](const std::shared_ptr<Core>& core) { return nn::make_handle(core); })
      .def("take_parameters", &take_parameters)
      .def("prepare", &prepare, WithoutGil())
      .def(
          "release", [](Core& core) { nn::Loan::take_back(*core.any.owner); }, WithoutGil())
      .def("read_state", &read_state)
      .def(
          "save_state", [](Core& core) { return core.state.save(); }, WithoutGil())
      .def(
          "load_state", [](Core& core, const at::Tensor& bytes) { core.state.load(bytes); },
          WithoutGil())
      .def("reset_state", &reset_state, WithoutGil())
      .def(
          "has_cast_shard",
          [](Core& core, std::size_t projection) {
            core.state.follow_saved_tensor();
            return core.state.has_cast_shard(projection);
          },
          WithoutGil())
      .def("cast_shard", &cast_shard, WithoutGil())
      .def(
          "balance_loss", [](Core& core) { return module_of<nn::MoeImpl>(core).balance_loss(); },
          WithoutGil())
      .def(
          "set_loss_scale",
          [](Core& core, float scale) { module_of<nn::MoeImpl>(core).set_loss_scale(scale); },
          WithoutGil())
      .def(
          "choice_bias", [](Core& core) { return module_of<nn::MoeImpl>(core).choice_bias(); },
          WithoutGil())
      .def(
          "set_choice_bias",
          [](Core& core, const at::Tensor& bias) {
            module_of<nn::MoeImpl>(core).set_choice_bias(bias);
          },
          WithoutGil());
  module.def("note_optimizer_step", [] { ++optimizer_steps; });
  module.def("optimizer_steps", [] { return optimizer_steps.load(); });
  module.def("layer", &run_forward);
  module.def("linear_cross_entropy", &run_head);
}

}  // namespace amaxis::python
