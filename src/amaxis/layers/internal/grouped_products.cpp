#include "amaxis/layers/internal/grouped_products.h"

#include <fmt/core.h>

#include "amaxis/core/internal/dispatch.h"
#include "amaxis/fp8/internal/launch.h"
#include "amaxis/ops/routing.h"

namespace amaxis {
namespace {

// Those of all ranks.
std::int64_t checked_experts(const Check& check, const Masters& masters,
                             const GroupedLinearOptions& options) {
  const std::int64_t held = masters.weight.size(0);
  if (masters.weight.elements() == 0 || held > kMaxExperts) {
    check.refuse("weight", fmt::format("1 to {} experts that are not empty", kMaxExperts),
                 "shape " + to_string(masters.weight.shape()));
  }
  const std::int64_t all = options.experts == 0 ? held : options.experts;
  if (all < held || all > kMaxExperts) {
    check.refuse("options.experts", fmt::format("{} to {}", held, kMaxExperts),
                 std::to_string(all));
  }
  if (options.first_expert < 0 || options.first_expert > all - held) {
    check.refuse("options.first_expert", fmt::format("0 to {}", all - held),
                 std::to_string(options.first_expert));
  }
  return all;
}

GroupedLayout role_layout(const LayerRecipe& recipe, Role role, const RowGroups& groups,
                          std::int64_t columns, DType activations) {
  if (recipe.scaling == Scaling::none) return {groups, columns, activations};
  return {groups, columns, recipe.formats[role], scale_format(recipe, role)};
}

// Observes nothing.
GroupedCastJob role_cast(const GroupedMatrix& out, const ScalingState& state,
                         std::int64_t first_expert, Role role) {
  const LayerRecipe& recipe = state.recipe();
  const bool power_of_two = out.scales.format.type != ScaleType::f32;
  return {.out = out,
          .rule = scale_rule(recipe.formats[role], recipe.margin, power_of_two),
          .records = {ScalingStateAccess::record(state, first_expert),
                      ScalingStateAccess::record_bytes(state)},
          .role = role,
          .delayed = recipe.scaling == Scaling::delayed};
}

}  // namespace

ExpertsCache::ExpertsCache(Context& ctx, const Masters& masters, const LayerRecipe& recipe,
                           std::int64_t first_expert)
    : first_expert_(first_expert),
      plan_(make_group_plan(ctx, nullptr, masters.weight.size(0), masters.weight_rows.rows)),
      layout_(role_layout(recipe, Role::weight,
                          groups_of(plan_, masters.weight.size(0), masters.weight_rows.rows),
                          masters.inputs(), DType::f32)) {
  master_ = masters.weight_rows;
  if (recipe.scaling == Scaling::none) return;
  allocate_codes(ctx, recipe);
  observation_ = Tensor::zeros(ctx, DType::u8, {layout_.groups.count, sizeof(Observation)});
}

void ExpertsCache::allocate_codes(Context& ctx, const LayerRecipe& recipe) {
  memory_ = layout_.allocate(ctx, {.transposed = needs_transposed(ctx.device(), recipe.scaling)});
}

void ExpertsCache::release() {
  memory_ = {};
  fresh_ = false;
}

void ExpertsCache::refresh(Context& ctx, const ScalingState& state, CastBatch* /*batch*/,
                           const AmaxHint& /*hint*/) {
  if (observation_ && !cast_values()) allocate_codes(ctx, state.recipe());
  if (!cast_values()) return;
  GroupedCastJob job = role_cast(layout_.view(memory_), state, first_expert_, Role::weight);
  job.kept = observation_.data<Observation>();
  AMAXIS_DISPATCH(ctx, cast_groups, master_, job);
  fresh_ = true;
}

GroupedMatrix ExpertsCache::get(Context& ctx, const ScalingState& state, DType activations) {
  if (!is_fp8(layout_.dtype) && (!cast_values() || layout_.dtype != activations)) {
    memory_ = GroupedLayout{layout_.groups, layout_.columns, activations}.allocate(ctx, {});
    layout_.dtype = activations;
    fresh_ = false;
  }
  if (!fresh_) refresh(ctx, state, nullptr, {});
  return layout_.view(memory_);
}

GroupedProducts::GroupedProducts(Context& ctx, const Check& check, const LayerRecipe& recipe,
                                 const Masters& masters, const Options& options)
    : state(ctx, recipe, checked_experts(check, masters, options)),
      weight_cache(ctx, masters, recipe, options.first_expert),
      first_expert_(options.first_expert),
      transposes_(needs_transposed(ctx.device(), recipe.scaling)) {
  if (recipe.scaling == Scaling::none) return;
  const auto& [input, weight, grad] = recipe.formats;
  const ScaleFormat format = scale_format(recipe, Role::input);
  native_y_ = choose_native(check, recipe.strategy, {input, weight}, format);
  native_dx_ = choose_native(check, recipe.strategy, {grad, weight}, format);
  native_dw_ = choose_native(check, recipe.strategy, {grad, input}, format);
}

GroupedLayout GroupedProducts::layout_of(Role role, const RowGroups& groups, std::int64_t columns,
                                         DType activations) const {
  return role_layout(state.recipe(), role, groups, columns, activations);
}

GroupedMemory GroupedProducts::forward(Context& ctx, const RowGroups& groups, GroupedSource x,
                                       const Destination& y, bool training) {
  // Health figures need the values themselves in memory.
  const bool measured = training && observes && health.is_started();
  const Tensor computed = measured ? compute(ctx, x) : Tensor();
  const Matrix values = result_of(x);
  const GroupedMatrix weight = weight_cache.get(ctx, state, values.dtype);

  const GroupedLayout layout = layout_of(Role::input, groups, values.columns, values.dtype);
  GroupedMemory memory = layout.allocate(ctx, {.transposed = training && transposes_});
  GroupedCastJob cast = role_cast(layout.view(memory), state, first_expert_, Role::input);
  cast.observes = training && observes;
  if (cast.observes) cast.carried = weight_cache.observation();
  AMAXIS_DISPATCH(ctx, cast_groups, x, cast);

  AMAXIS_DISPATCH(ctx, grouped_matmul,
                  GroupedMatmulJob{GroupedProduct::output, cast.out, weight, y.matrix, y.accumulate,
                                   native_y_, state.recipe().fast_accumulate});
  if (measured) {
    health.measure(ctx, Role::input, GroupedCastLossJob{values, cast.out});
    health.measure(ctx, Role::weight, GroupedCastLossJob{weight_cache.master(), weight});
  }
  layout.keep_only_transposed(memory);
  return memory;
}

void GroupedProducts::backward(Context& ctx, const RowGroups& groups, const GroupedMemory& x,
                               DType activations, GroupedSource dy, const Destination& dx,
                               const Destination& dw) {
  if (!dx && !dw) return;
  const bool measured = observes && health.is_started();
  const Tensor computed = measured ? compute(ctx, dy) : Tensor();
  const Matrix values = result_of(dy);

  const GroupedLayout layout = layout_of(Role::grad, groups, values.columns, activations);
  const GroupedMemory memory =
      layout.allocate(ctx, {.as_is = dx || !transposes_, .transposed = dw && transposes_});
  GroupedCastJob cast = role_cast(layout.view(memory), state, first_expert_, Role::grad);
  cast.observes = observes;
  AMAXIS_DISPATCH(ctx, cast_groups, dy, cast);
  if (measured) health.measure(ctx, Role::grad, GroupedCastLossJob{values, cast.out});

  if (dx) {
    const GroupedMatrix weight = weight_cache.get(ctx, state, activations);
    AMAXIS_DISPATCH(ctx, grouped_matmul,
                    GroupedMatmulJob{GroupedProduct::input_gradient, cast.out, weight, dx.matrix,
                                     dx.accumulate, native_dx_});
  }
  if (dw) {
    const std::int64_t inputs = weight_cache.master().columns;
    const GroupedMatrix input = layout_of(Role::input, groups, inputs, activations).view(x);
    AMAXIS_DISPATCH(ctx, grouped_matmul,
                    GroupedMatmulJob{GroupedProduct::weight_gradient, cast.out, input, dw.matrix,
                                     dw.accumulate, native_dw_});
  }
}

}  // namespace amaxis
