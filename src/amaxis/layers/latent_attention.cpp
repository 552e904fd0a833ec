// The projections, norms and rotations around MLA's heads, which are in internal/latent_heads.h.
#include "amaxis/layers/latent_attention.h"

#include "amaxis/core/internal/fail.h"
#include "amaxis/core/internal/matrix_views.h"
#include "amaxis/core/internal/profile_range.h"
#include "amaxis/layers/internal/borrowed_weights.h"
#include "amaxis/layers/internal/cached_pass.h"
#include "amaxis/layers/internal/composite.h"
#include "amaxis/layers/internal/latent_heads.h"
#include "amaxis/layers/internal/linear_access.h"
#include "amaxis/layers/internal/normed_projection.h"
#include "amaxis/layers/internal/scaled_weight.h"
#include "amaxis/ops/rms_norm.h"

namespace amaxis {

struct LatentAttention::Impl {
  static constexpr const char* kClassName = "LatentAttention";

  Impl(Context& ctx, const Recipe& recipe, const std::string& layer_name, const Weights& borrowed,
       const Options& chosen)
      : name(layer_name),
        weights(ctx, borrowed),
        options(chosen),
        geometry(Check(ctx, "LatentAttention", name), weights, options),
        q(weights.add_projection(ctx, recipe, name + ".q", &Weights::q)),
        kv_down(weights.add_projection(ctx, recipe, name + ".kv_down", &Weights::kv_down)),
        out(weights.add_projection(ctx, recipe, name + ".out", &Weights::out)),
        rope(make_rope(ctx)) {
    if (weights.q_down)
      q_down = &weights.add_projection(ctx, recipe, name + ".q_down", &Weights::q_down);
    if (!options.expands) return;
    kv_up = &weights.add_shared_projection(ctx, recipe, name + ".kv_up", &Weights::kv_up);
    LinearAccess::scaled_weight(*kv_up).set_older_sibling(kv_down.name());
  }

  std::optional<Rope> make_rope(Context& ctx) const {
    if (!options.rope) return std::nullopt;
    return with_origin("layer '" + name + "'",
                       [&] { return Rope(ctx, geometry.positional, *options.rope); });
  }

  CacheShape cache_shape() const { return {1, geometry.latent, geometry.positional}; }
  TensorView latent_rows(const TensorView& keys) const {
    return merge_heads(geometry.latent_of(keys));
  }

  ExpandedHeads expanded_heads(const AttentionBatch& batch, const Saved& saved) const {
    return {.geometry = geometry,
            .plan = *batch.sequences,
            .options = {.scale = geometry.scale,
                        .causal = Causal::top_left,
                        .deterministic = options.deterministic},
            .queries = saved.queries_,
            .expanded = saved.expanded_,
            .positional = geometry.positional_of(saved.keys_)};
  }

  AbsorbedHeads absorbed_heads(const AttentionBatch& batch, const Saved& saved) const {
    return {.geometry = geometry,
            .plan = *batch.paged,
            .options = {.scale = geometry.scale,
                        .deterministic = options.deterministic,
                        .cache_scales = batch.cache_scales()},
            .queries = saved.queries_,
            .folded_queries = saved.folded_queries_,
            .kv_up = weights.kv_up,
            .cache = batch.cache};
  }

  void check_batch(const Check& check, const AttentionBatch& batch, DType dtype) const {
    check.input("weights.q", weights.q);
    if (!batch.is_cached() && !kv_up) {
      check.refuse("expands", "true in a layer that runs without a cache", "false");
    }
    batch.check_suits(check, dtype, cache_shape());
  }

  Saved forward(Context& ctx, const AttentionBatch& batch, const TensorView& x, const Output& y,
                bool training) {
    const Check check(ctx, training ? "forward" : "evaluate", name);
    const ProfileRange range(ctx, name, training ? "forward" : "evaluate");
    check_batch(check, batch, x.dtype());
    const std::int64_t tokens = batch.tokens();
    const TensorView input = check_tokens(check, "x", x, tokens, weights.kv_down.size(1));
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
    if (training) saved.lse_ = Tensor(ctx, DType::f32, {tokens, geometry.heads});
    make_queries_and_keys(ctx, input, training, saved);
    if (rope) rope->rotate(ctx, batch.positions(), geometry.positional_of(saved.queries_));
    if (rope) rope->rotate(ctx, batch.positions(), geometry.positional_of(saved.keys_));

    Tensor values(ctx, x.dtype(), {tokens, geometry.heads, geometry.value});
    if (batch.is_cached()) {
      attend_over_cache(ctx, batch, values, saved);
    } else {
      attend_expanded(ctx, batch, values, training, saved);
    }
    saved.out_ = project(ctx, out, merge_heads(values), output, training);
    if (!batch.is_cached()) saved.attended_ = std::move(values);
    return saved;
  }

  // `linear(rms_norm(x, gain))` in one cast, or `linear(x)` without a gain. Keeps no copy of `x`.
  Linear::Saved project_normed(Context& ctx, Linear& linear, const TensorView& x,
                               const TensorView& gain, const TensorView& y, bool training) const {
    if (!gain) return project(ctx, linear, x, y, training);
    const NormedRows normed{strided_matrix(x), strided_matrix(gain), options.norm_epsilon};
    return LinearAccess::forward_from(linear, ctx, normed, y, training);
  }

  void make_queries_and_keys(Context& ctx, const TensorView& x, bool training, Saved& saved) {
    const std::int64_t tokens = x.size(0);
    saved.keys_ = Tensor(ctx, x.dtype(), {tokens, 1, weights.kv_down.size(0)});
    saved.queries_ =
        Tensor(ctx, x.dtype(), {tokens, geometry.heads, geometry.plain + geometry.positional});
    saved.kv_down_ = NormedProjection{kv_down, weights.input_norm, options.norm_epsilon}.forward(
        ctx, x, merge_heads(saved.keys_), training, saved.x_);

    const TensorView queries = merge_heads(saved.queries_);
    if (!q_down) {
      saved.q_ = project_normed(ctx, q, x, weights.input_norm, queries, training);
      return;
    }
    saved.q_before_norm_ = Tensor(ctx, x.dtype(), {tokens, weights.q_down.size(0)});
    saved.q_down_ =
        project_normed(ctx, *q_down, x, weights.input_norm, saved.q_before_norm_, training);
    saved.q_ = project_normed(ctx, q, saved.q_before_norm_, weights.q_norm, queries, training);
  }

  void attend_expanded(Context& ctx, const AttentionBatch& batch, const TensorView& values,
                       bool training, Saved& saved) {
    saved.expanded_ =
        Tensor(ctx, values.dtype(), values.shape().with(-1, geometry.plain + geometry.value));
    saved.kv_up_ = project_normed(ctx, *kv_up, latent_rows(saved.keys_), weights.kv_norm,
                                  merge_heads(saved.expanded_), training);
    expanded_heads(batch, saved).attend(ctx, {values, saved.lse_});
  }

  void attend_over_cache(Context& ctx, const AttentionBatch& batch, const TensorView& values,
                         Saved& saved) const {
    const Tensor latent(ctx, values.dtype(), {values.size(0), 1, geometry.latent});
    rms_norm(ctx, latent_rows(saved.keys_), weights.kv_norm, merge_heads(latent),
             {options.norm_epsilon});
    batch.append(ctx, {latent, geometry.positional_of(saved.keys_)});
    saved.folded_queries_ = Tensor(ctx, values.dtype(), values.shape().with(-1, geometry.latent));
    saved.attended_ = Tensor(ctx, values.dtype(), saved.folded_queries_.shape());
    absorbed_heads(batch, saved).attend(ctx, {saved.attended_, saved.lse_}, values);
  }

  void check_backward(const Check& check, const AttentionBatch& batch, const Saved& saved,
                      const TensorView& dy, const Gradients& gradients) const {
    check.input("weights.q", weights.q);
    if (q_down) check_saved(check, *q_down, saved.q_down_);
    check_saved(check, q, saved.q_);
    check_saved(check, kv_down, saved.kv_down_);
    check_saved(check, out, saved.out_);
    check_batch(check, batch, saved.queries_.dtype());
    batch.check_same(check, saved.cached_, saved.plan_identity_, saved.cache_keys_);
    if (!batch.is_cached()) check_saved(check, *kv_up, saved.kv_up_);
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
    const std::int64_t tokens = batch.tokens();
    const TensorView upstream = check_tokens(check, "dy", dy, tokens, weights.out.size(0));
    const Output dx = check_token_result(check, "gradients.input", gradients.input, saved.x_shape_,
                                         /*optional=*/true);

    weights.note_call(ctx, name);
    const DType dtype = saved.queries_.dtype();
    const HeadGradients d{Tensor(ctx, dtype, {tokens, geometry.heads, geometry.value}),
                          Tensor(ctx, dtype, saved.queries_.shape()),
                          Tensor(ctx, dtype, saved.keys_.shape())};
    out.backward(ctx, saved.out_, upstream, {merge_heads(d.values), gradients.out});
    if (batch.is_cached()) {
      attend_over_cache_backward(ctx, batch, saved, d, gradients);
    } else {
      attend_expanded_backward(ctx, batch, saved, d, gradients);
    }
    if (rope) rope->rotate_back(ctx, batch.positions(), geometry.positional_of(d.queries));
    if (rope) rope->rotate_back(ctx, batch.positions(), geometry.positional_of(d.keys));

    if (!weights.input_norm || (!dx && !gradients.input_norm)) {
      return queries_and_keys_backward(ctx, saved, d, dx, gradients);
    }
    const Tensor d_normed(ctx, dtype, saved.x_.shape());
    queries_and_keys_backward(ctx, saved, d, d_normed, gradients);
    rms_norm_backward(ctx, saved.x_, weights.input_norm, d_normed, {dx, gradients.input_norm},
                      {options.norm_epsilon});
  }

  // Attention's backward pass finds the last two from the first.
  struct HeadGradients {
    Tensor values;
    Tensor queries;
    Tensor keys;  // of the latent before its norm, and of the positional key
  };

  void attend_expanded_backward(Context& ctx, const AttentionBatch& batch, const Saved& saved,
                                const HeadGradients& d, const Gradients& gradients) {
    const Tensor d_expanded(ctx, saved.expanded_.dtype(), saved.expanded_.shape());
    expanded_heads(batch, saved)
        .attend_backward(ctx, {saved.attended_, saved.lse_}, d.values,
                         {d.queries, d_expanded, geometry.positional_of(d.keys)});
    NormedProjection{*kv_up, weights.kv_norm, options.norm_epsilon}.backward(
        ctx, saved.kv_up_, latent_rows(saved.keys_), matrix_of(merge_heads(d_expanded)),
        {latent_rows(d.keys), gradients.kv_up}, gradients.kv_norm);
  }

  void attend_over_cache_backward(Context& ctx, const AttentionBatch& batch, const Saved& saved,
                                  const HeadGradients& d, const Gradients& gradients) const {
    const KeyValue appended{geometry.latent_of(d.keys), geometry.positional_of(d.keys)};
    absorbed_heads(batch, saved)
        .attend_backward(ctx, {saved.attended_, saved.lse_}, d.values,
                         {d.queries, appended, gradients.kv_up, gradients.cache});
    rms_norm_backward(ctx, latent_rows(saved.keys_), weights.kv_norm, latent_rows(d.keys),
                      {latent_rows(d.keys), gradients.kv_norm}, {options.norm_epsilon});
  }

  // `result` is the gradient of what the first projections read.
  void queries_and_keys_backward(Context& ctx, const Saved& saved, const HeadGradients& d,
                                 const Output& result, const Gradients& gradients) {
    InputGradient dx(ctx, result);
    kv_down.backward(ctx, saved.kv_down_, merge_heads(d.keys), {dx.next_term(), gradients.kv_down});
    if (q_down) {
      const Tensor d_compressed(ctx, d.queries.dtype(), saved.q_before_norm_.shape());
      NormedProjection{q, weights.q_norm, options.norm_epsilon}.backward(
          ctx, saved.q_, saved.q_before_norm_, matrix_of(merge_heads(d.queries)),
          {d_compressed, gradients.q}, gradients.q_norm);
      q_down->backward(ctx, saved.q_down_, d_compressed, {dx.next_term(), gradients.q_down});
    } else {
      q.backward(ctx, saved.q_, merge_heads(d.queries), {dx.next_term(), gradients.q});
    }
    dx.finish(ctx);
  }

  std::string name;
  BorrowedWeights<LatentAttention> weights;
  Options options;
  LatentGeometry geometry;
  Linear* q_down = nullptr;
  Linear& q;
  Linear& kv_down;
  Linear* kv_up = nullptr;
  Linear& out;
  std::optional<Rope> rope;
};

LatentAttention::LatentAttention(Context& ctx, const Recipe& recipe, const std::string& name,
                                 const Weights& weights, const Options& options)
    : impl_(std::make_unique<Impl>(ctx, recipe, name, weights, options)) {}

LatentAttention::LatentAttention(LatentAttention&&) noexcept = default;
LatentAttention& LatentAttention::operator=(LatentAttention&&) noexcept = default;
LatentAttention::~LatentAttention() = default;

LatentAttention::Saved LatentAttention::forward(Context& ctx, const SequencePlan& plan,
                                                const TensorView& x, const Output& y) {
  return impl_->forward(ctx, {&plan}, x, y, /*training=*/true);
}

void LatentAttention::evaluate(Context& ctx, const SequencePlan& plan, const TensorView& x,
                               const Output& y) {
  impl_->forward(ctx, {&plan}, x, y, /*training=*/false);
}

void LatentAttention::backward(Context& ctx, const SequencePlan& plan, const Saved& saved,
                               const TensorView& dy, const Gradients& gradients) {
  impl_->backward(ctx, {&plan}, saved, dy, gradients);
}

KeyValue LatentAttention::add_storage(Context& ctx, PagedCache& cache, DType dtype) const {
  return cache.add_storage(ctx, dtype, 1, impl_->geometry.latent, impl_->geometry.positional);
}

LatentAttention::Saved LatentAttention::forward(Context& ctx, const PagedPlan& plan,
                                                const KeyValue& cache, const TensorView& x,
                                                const Output& y) {
  return impl_->forward(ctx, {nullptr, &plan, cache}, x, y, /*training=*/true);
}

void LatentAttention::evaluate(Context& ctx, const PagedPlan& plan, const KeyValue& cache,
                               const TensorView& x, const Output& y) {
  impl_->forward(ctx, {nullptr, &plan, cache}, x, y, /*training=*/false);
}

void LatentAttention::backward(Context& ctx, const PagedPlan& plan, const KeyValue& cache,
                               const Saved& saved, const TensorView& dy,
                               const Gradients& gradients) {
  impl_->backward(ctx, {nullptr, &plan, cache}, saved, dy, gradients);
}

Fp8Cache LatentAttention::add_fp8_storage(Context& ctx, PagedCache& cache) const {
  return cache.add_fp8_storage(ctx, 1, impl_->geometry.latent, impl_->geometry.positional);
}

void LatentAttention::evaluate(Context& ctx, const PagedPlan& plan, const Fp8Cache& cache,
                               const TensorView& x, const Output& y) {
  impl_->forward(ctx, {nullptr, &plan, cache.codes, &cache}, x, y, /*training=*/false);
}

void LatentAttention::rebind(Context& ctx, const Weights& weights) {
  const Check check(ctx, "rebind", impl_->name);
  impl_->weights.check_same_shapes(check, weights);
  const LatentGeometry geometry(check, weights, impl_->options);
  impl_->weights.rebind(ctx, weights, [&] { impl_->rope = impl_->make_rope(ctx); });
  impl_->geometry = geometry;
}

std::vector<Linear*> LatentAttention::linears() {
  return impl_->weights.linears();
}

}  // namespace amaxis
