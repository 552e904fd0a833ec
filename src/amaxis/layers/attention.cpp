#include "amaxis/layers/attention.h"

#include <fmt/core.h>

#include "amaxis/attention/internal/arguments.h"
#include "amaxis/core/copy.h"
#include "amaxis/core/internal/fail.h"
#include "amaxis/core/internal/profile_range.h"
#include "amaxis/layers/internal/borrowed_weights.h"
#include "amaxis/layers/internal/cached_pass.h"
#include "amaxis/layers/internal/composite.h"
#include "amaxis/layers/internal/linear_access.h"
#include "amaxis/layers/internal/normed_projection.h"
#include "amaxis/layers/internal/operand.h"
#include "amaxis/ops/internal/arguments.h"
#include "amaxis/ops/norm_rope.h"
#include "amaxis/ops/swiglu.h"

namespace amaxis {
namespace {

struct Geometry {
  std::int64_t heads;
  std::int64_t kv_heads;
  std::int64_t gate_heads;  // 0, or as many as `heads`
  std::int64_t size;

  std::int64_t qk_heads() const { return heads + kv_heads; }
  std::int64_t qkv_heads() const { return heads + 2 * kv_heads; }
  std::int64_t all_heads() const { return qkv_heads() + gate_heads; }
  // Parts of [tokens, all heads, size].
  TensorView q(const TensorView& all) const { return all.slice(1, 0, heads); }
  TensorView k(const TensorView& all) const { return all.slice(1, heads, qk_heads()); }
  TensorView v(const TensorView& all) const { return all.slice(1, qk_heads(), qkv_heads()); }
  TensorView q_and_k(const TensorView& all) const { return all.slice(1, 0, qk_heads()); }
  // As [tokens, heads * size].
  TensorView gate(const TensorView& all) const {
    return merge_heads(all.slice(1, qkv_heads(), all_heads()));
  }
};

// The operators take sinks in FP32.
class FloatSinks {
 public:
  FloatSinks(Context& ctx, const TensorView& sinks) : view_(sinks) {
    if (!sinks || sinks.dtype() == DType::f32) return;
    view_ = widened_ = Tensor(ctx, DType::f32, sinks.shape());
    cast(ctx, sinks, widened_);
  }

  const TensorView& view() const { return view_; }

 private:
  Tensor widened_;
  TensorView view_;
};

ScoreOptions score_options(const Attention::Options& options, const TensorView& sinks) {
  return {options.scale, options.window, options.softcap, sinks};
}

AttentionOptions dense_options(const Attention::Options& options, const TensorView& sinks) {
  return {.causal = options.causal ? Causal::top_left : Causal::none,
          .deterministic = options.deterministic,
          .scores = score_options(options, sinks)};
}

Geometry check_geometry(const Check& check, const Attention::Weights& weights,
                        const Attention::Options& options) {
  const std::int64_t heads = check_head_count(check, "heads", options.heads);
  const std::int64_t kv_heads = options.kv_heads == 0 ? heads : options.kv_heads;
  if (kv_heads < 0 || heads % kv_heads != 0) {
    check.refuse("kv_heads", fmt::format("a divisor of the {} heads", heads),
                 std::to_string(kv_heads));
  }
  const std::int64_t rows = check.input("weights.qkv", weights.qkv).floating().rank(2).rows().rows;
  Geometry geometry{heads, kv_heads, options.output_gate ? heads : 0, 0};
  geometry.size = rows / geometry.all_heads();
  if (rows % geometry.all_heads() != 0 || geometry.size < 1 ||
      geometry.size > flash::kMaxDenseWidth) {
    check.refuse("weights.qkv",
                 fmt::format("rows for {} heads of a size from 1 to {}", geometry.all_heads(),
                             flash::kMaxDenseWidth),
                 "shape " + to_string(weights.qkv.shape()));
  }
  check.input("weights.out", weights.out)
      .floating()
      .rank(2)
      .last_axis(heads * geometry.size)
      .rows();
  check_optional_vector(check, "weights.qkv_bias", weights.qkv_bias, rows);
  check_optional_vector(check, "weights.out_bias", weights.out_bias, weights.out.size(0));
  check_optional_vector(check, "weights.q_norm", weights.q_norm, geometry.size);
  check_optional_vector(check, "weights.k_norm", weights.k_norm, geometry.size);
  check_optional_vector(check, "weights.input_norm", weights.input_norm, weights.qkv.size(1));
  check_optional_vector(check, "weights.sinks", weights.sinks, heads);
  check_not_negative(check, "norm_epsilon", options.norm_epsilon);
  check_finite(check, "head_norm_offset", options.head_norm_offset);
  flash::check_softcap(check, options.softcap, check_scale(check, options.scale, geometry.size));
  flash::Layout unused;
  flash::check_mask(check, dense_options(options, {}), unused);
  return geometry;
}

}  // namespace

struct Attention::Impl {
  static constexpr const char* kClassName = "Attention";

  Impl(Context& ctx, const Recipe& recipe, const std::string& layer_name, const Weights& borrowed,
       const Options& chosen)
      : name(layer_name),
        weights(ctx, borrowed),
        options(chosen),
        geometry(check_geometry(Check(ctx, "Attention", name), weights, options)),
        qkv(weights.add_projection(ctx, recipe, name + ".qkv", &Weights::qkv, &Weights::qkv_bias)),
        out(weights.add_projection(ctx, recipe, name + ".out", &Weights::out, &Weights::out_bias)),
        rope(make_rope(ctx)) {}

  std::optional<Rope> make_rope(Context& ctx) const {
    if (!options.rope) return std::nullopt;
    return with_origin("layer '" + name + "'",
                       [&] { return Rope(ctx, geometry.size, *options.rope); });
  }

  NormedProjection normed_qkv() { return {qkv, weights.input_norm, options.norm_epsilon}; }
  CacheShape cache_shape() const { return {geometry.kv_heads, geometry.size, geometry.size}; }
  PagedOptions paged_options(const AttentionBatch& batch, const TensorView& sinks) const {
    return {.causal = options.causal,
            .deterministic = options.deterministic,
            .scores = score_options(options, sinks),
            .cache_scales = batch.cache_scales()};
  }

  bool has_head_norm() const { return weights.q_norm || weights.k_norm; }
  NormRopeOptions head_norm_options() const {
    return {options.norm_epsilon, options.head_norm_offset};
  }
  NormRopeInputs head_norm_inputs(const AttentionBatch& batch, const TensorView& all) const {
    return {.q = geometry.q(all),
            .k = geometry.k(all),
            .q_weight = weights.q_norm,
            .k_weight = weights.k_norm,
            .rope = rope ? &*rope : nullptr,
            .positions = batch.positions()};
  }

  // Where q and k lie once they are normalised and rotated.
  static const TensorView& ready_heads(const Saved& saved) {
    return saved.normed_ ? saved.normed_ : saved.projected_;
  }

  void check_batch(const Check& check, const AttentionBatch& batch, DType dtype) const {
    check.input("weights.qkv", weights.qkv);
    batch.check_suits(check, dtype, cache_shape());
  }

  Saved forward(Context& ctx, const AttentionBatch& batch, const TensorView& x, const Output& y,
                bool training) {
    const Check check(ctx, training ? "forward" : "evaluate", name);
    const ProfileRange range(ctx, name, training ? "forward" : "evaluate");
    const std::int64_t tokens = batch.tokens();
    check_batch(check, batch, x.dtype());
    const TensorView input = check_tokens(check, "x", x, tokens, weights.qkv.size(1));
    const Output output =
        check_token_result(check, "y", y, x.shape().with(-1, weights.out.size(0)));
    weights.check_spared_by(check, "y", y.tensor);
    batch.check_spared_by(check, y.tensor);

    weights.note_call(ctx, name);
    Saved saved;
    saved.x_shape_ = x.shape();
    saved.cached_ = batch.is_cached();
    saved.plan_identity_ = batch.identity();
    saved.cache_keys_ = batch.cache.k.data();
    const auto heads = [&](std::int64_t count) {
      return Tensor(ctx, x.dtype(), {tokens, count, geometry.size});
    };
    saved.projected_ = heads(geometry.all_heads());
    saved.attended_ = heads(geometry.heads);
    if (training && has_head_norm()) saved.normed_ = heads(geometry.qk_heads());
    if (training) saved.lse_ = Tensor(ctx, DType::f32, {tokens, geometry.heads});

    saved.qkv_ =
        normed_qkv().forward(ctx, input, merge_heads(saved.projected_), training, saved.x_);
    prepare_heads(ctx, batch, saved);
    attend(ctx, batch, saved);
    saved.out_ = project_out(ctx, saved, output, training);
    return saved;
  }

  void prepare_heads(Context& ctx, const AttentionBatch& batch, const Saved& saved) const {
    const TensorView& ready = ready_heads(saved);
    if (has_head_norm()) {
      norm_rope(ctx, head_norm_inputs(batch, saved.projected_),
                {geometry.q(ready), geometry.k(ready)}, head_norm_options());
    } else if (rope) {
      rope->rotate(ctx, batch.positions(), geometry.q_and_k(ready));
    }
  }

  void attend(Context& ctx, const AttentionBatch& batch, const Saved& saved) const {
    const TensorView q = geometry.q(ready_heads(saved));
    const KeyValue rows{geometry.k(ready_heads(saved)), geometry.v(saved.projected_)};
    const AttentionResults results{saved.attended_, saved.lse_};
    const FloatSinks sinks(ctx, weights.sinks);
    if (!batch.is_cached()) {
      return attention(ctx, {q, rows.k, rows.v, batch.sequences}, results,
                       dense_options(options, sinks.view()));
    }
    batch.append(ctx, rows);
    paged_attention(ctx, *batch.paged, {q, batch.cache.k, batch.cache.v}, results,
                    paged_options(batch, sinks.view()));
  }

  Linear::Saved project_out(Context& ctx, const Saved& saved, const Output& y, bool training) {
    const TensorView attended = merge_heads(saved.attended_);
    if (!options.output_gate) return project(ctx, out, attended, y, training);
    const GatedRows gated{GateFunction::sigmoid, strided_matrix(geometry.gate(saved.projected_)),
                          strided_matrix(attended)};
    return LinearAccess::forward_from(out, ctx, gated, y, training);
  }

  void check_backward(const Check& check, const AttentionBatch& batch, const Saved& saved,
                      const TensorView& dy, const Gradients& gradients) const {
    check_saved(check, qkv, saved.qkv_);
    check_saved(check, out, saved.out_);
    check_batch(check, batch, saved.projected_.dtype());
    batch.check_same(check, saved.cached_, saved.plan_identity_, saved.cache_keys_);
    check.input("dy", dy).shape(saved.x_shape_.with(-1, weights.out.size(0)));
    weights.check_gradients(check, gradients, dy,
                            {{"cache", batch.cache.k},
                             {"cache", batch.cache.v},
                             {"gradients.cache", gradients.cache.k},
                             {"gradients.cache", gradients.cache.v}});
    batch.check_cache_gradient(check, gradients.cache, cache_shape());
  }

  void backward(Context& ctx, const AttentionBatch& batch, const Saved& saved, const TensorView& dy,
                const Gradients& gradients) {
    const Check check(ctx, "backward", name);
    const ProfileRange range(ctx, name, "backward");
    check_backward(check, batch, saved, dy, gradients);
    const TensorView upstream = check_tokens(check, "dy", dy, batch.tokens(), weights.out.size(0));
    const Output dx = check_token_result(check, "gradients.input", gradients.input, saved.x_shape_,
                                         /*optional=*/true);

    weights.note_call(ctx, name);
    const Tensor d_attended(ctx, saved.attended_.dtype(), saved.attended_.shape());
    const Tensor d_all(ctx, saved.projected_.dtype(), saved.projected_.shape());
    out.backward(ctx, saved.out_, upstream,
                 {merge_heads(d_attended), gradients.out, gradients.out_bias});
    if (options.output_gate) {
      const TensorView gradient = merge_heads(d_attended);
      glu_backward(ctx, geometry.gate(saved.projected_), merge_heads(saved.attended_), gradient,
                   {.gate = geometry.gate(d_all), .up = gradient});
    }
    attend_backward(ctx, batch, saved, d_attended, d_all, gradients);
    prepare_heads_backward(ctx, batch, saved, d_all, gradients);
    normed_qkv().backward(ctx, saved.qkv_, saved.x_, matrix_of(merge_heads(d_all)),
                          {dx, gradients.qkv, gradients.qkv_bias}, gradients.input_norm);
  }

  void attend_backward(Context& ctx, const AttentionBatch& batch, const Saved& saved,
                       const TensorView& dout, const TensorView& d_all,
                       const Gradients& gradients) const {
    const TensorView& ready = ready_heads(saved);
    const AttentionResults results{saved.attended_, saved.lse_};
    const FloatSinks sinks(ctx, weights.sinks);
    if (!batch.is_cached()) {
      return attention_backward(
          ctx,
          {geometry.q(ready), geometry.k(ready), geometry.v(saved.projected_), batch.sequences},
          results, dout, {geometry.q(d_all), geometry.k(d_all), geometry.v(d_all), gradients.sinks},
          dense_options(options, sinks.view()));
    }
    const CacheGradientSums sums(ctx, batch.cache, gradients.cache);
    paged_attention_backward(ctx, *batch.paged, {geometry.q(ready), batch.cache.k, batch.cache.v},
                             results, dout,
                             {.q = geometry.q(d_all),
                              .k_cache = sums.k(),
                              .v_cache = sums.v(),
                              .sinks = gradients.sinks},
                             paged_options(batch, sinks.view()));
    paged_append_backward(ctx, *batch.paged, sums.tensors(),
                          {geometry.k(d_all), geometry.v(d_all)});
  }

  // In place.
  void prepare_heads_backward(Context& ctx, const AttentionBatch& batch, const Saved& saved,
                              const TensorView& d_all, const Gradients& gradients) const {
    if (has_head_norm()) {
      const TensorView dq = geometry.q(d_all);
      const TensorView dk = geometry.k(d_all);
      norm_rope_backward(ctx, head_norm_inputs(batch, saved.projected_), {dq, dk},
                         {dq, dk, gradients.q_norm, gradients.k_norm}, head_norm_options());
    } else if (rope) {
      rope->rotate_back(ctx, batch.positions(), geometry.q_and_k(d_all));
    }
  }

  std::string name;
  BorrowedWeights<Attention> weights;
  Options options;
  Geometry geometry;
  Linear& qkv;
  Linear& out;
  std::optional<Rope> rope;
};

Attention::Attention(Context& ctx, const Recipe& recipe, const std::string& name,
                     const Weights& weights, const Options& options)
    : impl_(std::make_unique<Impl>(ctx, recipe, name, weights, options)) {}

Attention::Attention(Attention&&) noexcept = default;
Attention& Attention::operator=(Attention&&) noexcept = default;
Attention::~Attention() = default;

Attention::Saved Attention::forward(Context& ctx, const SequencePlan& plan, const TensorView& x,
                                    const Output& y) {
  return impl_->forward(ctx, {&plan}, x, y, /*training=*/true);
}

void Attention::evaluate(Context& ctx, const SequencePlan& plan, const TensorView& x,
                         const Output& y) {
  impl_->forward(ctx, {&plan}, x, y, /*training=*/false);
}

void Attention::backward(Context& ctx, const SequencePlan& plan, const Saved& saved,
                         const TensorView& dy, const Gradients& gradients) {
  impl_->backward(ctx, {&plan}, saved, dy, gradients);
}

KeyValue Attention::add_storage(Context& ctx, PagedCache& cache, DType dtype) const {
  const CacheShape shape = impl_->cache_shape();
  return cache.add_storage(ctx, dtype, shape.heads, shape.k_size, shape.v_size);
}

Attention::Saved Attention::forward(Context& ctx, const PagedPlan& plan, const KeyValue& cache,
                                    const TensorView& x, const Output& y) {
  return impl_->forward(ctx, {nullptr, &plan, cache}, x, y, /*training=*/true);
}

void Attention::evaluate(Context& ctx, const PagedPlan& plan, const KeyValue& cache,
                         const TensorView& x, const Output& y) {
  impl_->forward(ctx, {nullptr, &plan, cache}, x, y, /*training=*/false);
}

void Attention::backward(Context& ctx, const PagedPlan& plan, const KeyValue& cache,
                         const Saved& saved, const TensorView& dy, const Gradients& gradients) {
  impl_->backward(ctx, {nullptr, &plan, cache}, saved, dy, gradients);
}

Fp8Cache Attention::add_fp8_storage(Context& ctx, PagedCache& cache) const {
  const CacheShape shape = impl_->cache_shape();
  return cache.add_fp8_storage(ctx, shape.heads, shape.k_size, shape.v_size);
}

void Attention::evaluate(Context& ctx, const PagedPlan& plan, const Fp8Cache& cache,
                         const TensorView& x, const Output& y) {
  impl_->forward(ctx, {nullptr, &plan, cache.codes, &cache}, x, y, /*training=*/false);
}

void Attention::rebind(Context& ctx, const Weights& weights) {
  const Check check(ctx, "rebind", impl_->name);
  impl_->weights.check_same_shapes(check, weights);
  check_geometry(check, weights, impl_->options);
  impl_->weights.rebind(ctx, weights, [&] { impl_->rope = impl_->make_rope(ctx); });
}

std::vector<Linear*> Attention::linears() {
  return impl_->weights.linears();
}

}  // namespace amaxis
