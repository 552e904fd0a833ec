// The stateless operators and their plans. Each takes its differentiable inputs as one list, in the
// adapter's order, and returns a list.

#include "amaxis/torch/functions.h"

#include "amaxis/torch/operators.h"
#include "binding.h"
#include "options.h"

namespace amaxis::python {
namespace {

// Which keys each query sees. A mask can tell all of it only when a graph runs.
struct Visibility {
  nn::AttentionPlans plans;
  Causal causal;
  std::int64_t window;
};

nn::SharedSequencePlan sequence_plan(const OptionalTensor& handle) {
  return held<const SequencePlan>(handle, "a SequencePlan");
}

at::Tensor make_sequence_plan(const std::vector<std::int64_t>& offsets, at::Device device) {
  return nn::make_handle(
      std::make_shared<const SequencePlan>(nn::current_context(device), offsets));
}

using Indices = std::vector<std::int32_t>;

at::Tensor make_paged_plan(std::int64_t pages, std::int64_t page_size, const Indices& page_table,
                           std::int64_t table_width, const Indices& lengths,
                           const Indices& query_sequence, const Indices& query_position,
                           at::Device device) {
  const PagedBatch batch{pages,   page_size,      page_table,    table_width,
                         lengths, query_sequence, query_position};
  return nn::make_handle(std::make_shared<const PagedPlan>(nn::current_context(device), batch));
}

Visibility visibility_of(const OptionalTensor& queries, const OptionalTensor& keys,
                         std::string_view causal, std::int64_t window) {
  return {{sequence_plan(queries), sequence_plan(keys)}, causal_named(causal), window};
}

at::Tensor make_visibility(const at::Tensor& queries, const at::Tensor& keys,
                           std::string_view causal, std::int64_t window) {
  return nn::make_handle(
      std::make_shared<Visibility>(visibility_of(queries, keys, causal, window)));
}

// `plan` is the queries' SequencePlan, or a whole Visibility.
Tensors run_attention(const OptionalTensors& inputs, const OptionalTensor& plan,
                      const OptionalTensor& key_plan, std::string_view causal, std::int64_t window,
                      std::optional<float> scale, float softcap, bool deterministic) {
  const auto whole = nn::held_by<Visibility>(plan.value_or(at::Tensor()));
  const Visibility seen = whole ? *whole : visibility_of(plan, key_plan, causal, window);
  const AttentionOptions options{
      .causal = seen.causal,
      .deterministic = deterministic,
      .scores = {.scale = scale, .window = seen.window, .softcap = softcap}};
  const Tensors in = tensors_of(inputs);
  return {nn::attention(in.at(0), in.at(1), in.at(2), options, seen.plans, in.at(3))};
}

// With four tensors before the sinks, it is MLA.
Tensors run_paged(const OptionalTensors& inputs, const at::Tensor& plan, bool causal,
                  std::int64_t window, std::optional<float> scale, float softcap,
                  bool deterministic) {
  const auto batch = held<const PagedPlan>(plan, "a PagedPlan");
  const PagedOptions options{.causal = causal,
                             .deterministic = deterministic,
                             .scores = {.scale = scale, .window = window, .softcap = softcap}};
  const Tensors in = tensors_of(inputs);
  if (in.size() == 5) return {nn::paged_mla(batch, {in[0], in[1], in[2], in[3]}, options, in[4])};
  return {nn::paged_attention(batch, in.at(0), in.at(1), in.at(2), options, in.at(3))};
}

Tensors run_gated_delta(const OptionalTensors& inputs, const OptionalTensor& plan,
                        std::optional<float> scale) {
  const Tensors in = tensors_of(inputs);
  const auto [out, final_state] = nn::gated_delta(
      {in.at(0), in.at(1), in.at(2), in.at(3), in.at(4), in.at(5), sequence_plan(plan)}, {scale});
  return {out, final_state};
}

Tensors run_rms_norm(const Tensors& inputs, float epsilon) {
  return {nn::rms_norm(inputs.at(0), inputs.at(1), {epsilon})};
}

Tensors run_gated(const Tensors& inputs, std::string_view function) {
  return {nn::gated(inputs.at(0), inputs.at(1), gate_named(function))};
}

Tensors run_cross_entropy(const Tensors& inputs, const at::Tensor& targets,
                          const OptionalTensor& token_weights, std::optional<float> scale,
                          std::int64_t ignore_index, float softcap, float z_loss) {
  const TensorView weights = nn::view_of(token_weights.value_or(at::Tensor()));
  return {
      nn::cross_entropy(inputs.at(0), targets, {scale, ignore_index, softcap, z_loss, weights})};
}

}  // namespace

void bind_functions(py::module_& module) {
  module.def("sequence_plan", &make_sequence_plan, WithoutGil());
  module.def("paged_plan", &make_paged_plan, WithoutGil());
  module.def("visibility", &make_visibility);
  module.def("attention", &run_attention, WithoutGil());
  module.def("paged_attention", &run_paged, WithoutGil());
  module.def("gated_delta", &run_gated_delta, WithoutGil());
  module.def("rms_norm", &run_rms_norm, WithoutGil());
  module.def("gated", &run_gated, WithoutGil());
  module.def("cross_entropy", &run_cross_entropy, WithoutGil());
}

}  // namespace amaxis::python
