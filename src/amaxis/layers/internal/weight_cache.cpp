#include "amaxis/layers/internal/weight_cache.h"

#include <utility>

#include "amaxis/core/copy.h"
#include "amaxis/fp8/internal/launch.h"
#include "amaxis/fp8/internal/quantized_parts.h"

namespace amaxis {

MatrixCache::MatrixCache(Context& ctx, const Matrix& master, const LayerRecipe& recipe,
                         bool transposed)
    : transposed_(transposed) {
  master_ = master;
  if (recipe.scaling == Scaling::none) return;
  allocate_codes(ctx, recipe);
  observation_ = Tensor::zeros(ctx, DType::u8, {sizeof(Observation)});
}

void MatrixCache::allocate_codes(Context& ctx, const LayerRecipe& recipe) {
  cast_.quantized =
      QuantizedTensor(ctx, recipe.formats.weight, {master_.rows, master_.columns},
                      scale_format(recipe, Role::weight), {.transposed = transposed_});
}

void MatrixCache::release() {
  cast_ = {};
  fresh_ = false;
}

void MatrixCache::refresh(Context& ctx, const ScalingState& state, CastBatch* batch,
                          const AmaxHint& hint) {
  if (observation_ && !cast_.quantized) allocate_codes(ctx, state.recipe());
  if (!cast_values()) return;
  if (cast_.quantized) {
    QuantizeJob job = role_job(ctx, master_, state, Role::weight);
    job.observation = observation_.data<Observation>();
    job.replace_observation = true;
    write_to(cast_.quantized, job);
    batch != nullptr ? batch->add(ctx, job, hint) : launch(ctx, job);
  } else {
    convert(ctx, master_, matrix_of(cast_.plain));
  }
  fresh_ = true;
}

Operand MatrixCache::cast_shard(Context& ctx, const ScalingState& state, const Matrix& rows,
                                const Matrix& amax, const TensorView& codes) {
  if (!primed_) {
    shard_scale_ = Tensor(ctx, DType::f32, {2});
    Tensor flag(ctx, DType::i32, {1});
    const std::int32_t set = 1;
    copy(ctx, TensorView(&set, DType::i32, Device::cpu(), {1}), flag);
    primed_ = std::move(flag);
  }
  // A cast of the amax alone has the scale and the observation of a cast of the whole weight.
  QuantizeJob whole = role_job(ctx, amax, state, Role::weight);
  whole.observation = observation_.data<Observation>();
  whole.replace_observation = true;
  const ScaleFormat format = whole.scales.format;
  const Tensor unused_code(ctx, codes.dtype(), {1, 1});
  write_to({format, {.codes = unused_code, .scale = shard_scale_.slice(0, 0, 1)}}, whole);
  launch(ctx, whole);

  const QuantizedTensor shard(format, {.codes = codes, .scale = shard_scale_.slice(0, 1, 2)});
  QuantizeJob part{.x = rows,
                   .rule = whole.rule,
                   .primed = primed_.data<std::int32_t>(),
                   .stored_scale = shard_scale_.data<float>(),
                   .surely_primed = ctx.device().is_cuda()};
  write_to(shard, part);
  launch(ctx, part);
  return {shard, {}};
}

Operand MatrixCache::get(Context& ctx, const ScalingState& state, DType activations) {
  if (is_fp8(master_.dtype)) {
    const TensorView codes(master_.data, master_.dtype, ctx.device(),
                           {master_.rows, master_.columns}, {master_.row_stride, 1});
    const ScaleFormat format = scale_format(state.recipe(), Role::weight);
    return {{format, {.codes = codes, .scale = shard_scale_.slice(0, 0, 1)}}, {}};
  }
  if (state.recipe().scaling == Scaling::none) {
    if (master_.dtype == activations) return Operand(master_);
    if (!cast_.plain || cast_.plain.dtype() != activations) {
      cast_.plain = Tensor(ctx, activations, {master_.rows, master_.columns});
      fresh_ = false;
    }
  }
  if (!fresh_) refresh(ctx, state, nullptr, {});
  return cast_;
}

}  // namespace amaxis
