#include "amaxis/torch/attention.h"

#include "amaxis/torch/internal/layer_call.h"

namespace amaxis::nn {
namespace {

at::Tensor pages_of(const PagedCache& cache, std::int64_t heads, std::int64_t size,
                    const at::TensorOptions& options) {
  return at::zeros({cache.pages(), cache.page_size(), heads, size}, options);
}

}  // namespace

AttentionImpl::AttentionImpl(Recipe recipe, std::string name, const AttentionShape& shape,
                             amaxis::Attention::Options options)
    : Fp8Module(std::move(recipe), std::move(name)), shape_(shape), options_(std::move(options)) {
  check_sizes(layer_name_, {{"width", shape.width}, {"heads", options_.heads}});
  if (shape_.head_size == 0) shape_.head_size = shape.width / options_.heads;
  if (options_.kv_heads == 0) options_.kv_heads = options_.heads;
  check_sizes(layer_name_, {{"head_size", shape_.head_size}, {"kv_heads", options_.kv_heads}});
  register_weights();
}

void AttentionImpl::register_weights() {
  const std::int64_t gates = options_.output_gate ? options_.heads : 0;
  const std::int64_t projected =
      (options_.heads + 2 * options_.kv_heads + gates) * shape_.head_size;
  qkv = register_parameter("qkv", initial_matrix(projected, shape_.width));
  out = register_parameter("out", initial_matrix(shape_.width, options_.heads * shape_.head_size));
  if (shape_.qkv_bias) qkv_bias = register_parameter("qkv_bias", at::zeros({projected}));
  if (shape_.out_bias) out_bias = register_parameter("out_bias", at::zeros({shape_.width}));
  if (shape_.head_norms) {
    const double unit_gain = 1.0 - options_.head_norm_offset;
    q_norm = register_parameter("q_norm", at::full({shape_.head_size}, unit_gain));
    k_norm = register_parameter("k_norm", at::full({shape_.head_size}, unit_gain));
  }
  if (shape_.input_norm) input_norm = register_parameter("input_norm", at::ones({shape_.width}));
  if (shape_.sinks) sinks = register_parameter("sinks", at::zeros({options_.heads}));
}

void AttentionImpl::bind(Context& ctx, std::span<const TensorView> views,
                         std::shared_ptr<Layer>& bound) const {
  bind_by_table<amaxis::Attention>(ctx, recipe_, layer_name_, views, bound, options_);
}

at::Tensor AttentionImpl::forward(const at::Tensor& x) {
  return forward_packed(uniform_plan(*this, x, last_plan_), x);
}

at::Tensor AttentionImpl::forward_packed(const SharedSequencePlan& plan, const at::Tensor& x) {
  return run_layer({*this, is_training(), shape_.width}, x, forward_of<amaxis::Attention>(plan));
}

at::Tensor AttentionImpl::forward_paged(const SharedPagedPlan& plan, PagedStorage& storage,
                                        const at::Tensor& x) {
  return run_layer({*this, is_training(), shape_.width, &storage, plan.get()}, x,
                   forward_of<amaxis::Attention>(plan, shared_views_of(storage)));
}

PagedStorage AttentionImpl::make_storage(const PagedCache& cache, at::ScalarType type) const {
  const at::TensorOptions options = qkv.options().dtype(type);
  return {pages_of(cache, options_.kv_heads, shape_.head_size, options),
          pages_of(cache, options_.kv_heads, shape_.head_size, options)};
}

LatentAttentionImpl::LatentAttentionImpl(Recipe recipe, std::string name, const LatentShape& shape,
                                         amaxis::LatentAttention::Options options)
    : Fp8Module(std::move(recipe), std::move(name)), shape_(shape), options_(std::move(options)) {
  check_sizes(layer_name_, {{"width", shape.width},
                            {"heads", options_.heads},
                            {"latent_size", shape.latent_size},
                            {"plain_size", shape.plain_size},
                            {"positional_size", shape.positional_size},
                            {"value_size", shape.value_size}});
  register_weights();
}

void LatentAttentionImpl::register_weights() {
  const auto& [width, query_rank, latent, plain, positional, values, has_input_norm] = shape_;
  const std::int64_t heads = options_.heads;
  if (query_rank != 0) {
    q_down = register_parameter("q_down", initial_matrix(query_rank, width));
    q_norm = register_parameter("q_norm", at::ones({query_rank}));
  }
  q = register_parameter(
      "q", initial_matrix(heads * (plain + positional), query_rank != 0 ? query_rank : width));
  kv_down = register_parameter("kv_down", initial_matrix(latent + positional, width));
  kv_norm = register_parameter("kv_norm", at::ones({latent}));
  kv_up = register_parameter("kv_up", initial_matrix(heads * (plain + values), latent));
  out = register_parameter("out", initial_matrix(width, heads * values));
  if (has_input_norm) input_norm = register_parameter("input_norm", at::ones({width}));
}

void LatentAttentionImpl::bind(Context& ctx, std::span<const TensorView> views,
                               std::shared_ptr<Layer>& bound) const {
  bind_by_table<amaxis::LatentAttention>(ctx, recipe_, layer_name_, views, bound, options_);
}

at::Tensor LatentAttentionImpl::forward(const at::Tensor& x) {
  return forward_packed(uniform_plan(*this, x, last_plan_), x);
}

at::Tensor LatentAttentionImpl::forward_packed(const SharedSequencePlan& plan,
                                               const at::Tensor& x) {
  return run_layer({*this, is_training(), shape_.width}, x,
                   forward_of<amaxis::LatentAttention>(plan));
}

at::Tensor LatentAttentionImpl::forward_paged(const SharedPagedPlan& plan, PagedStorage& storage,
                                              const at::Tensor& x) {
  return run_layer({*this, is_training(), shape_.width, &storage, plan.get()}, x,
                   forward_of<amaxis::LatentAttention>(plan, shared_views_of(storage)));
}

PagedStorage LatentAttentionImpl::make_storage(const PagedCache& cache, at::ScalarType type) const {
  const at::TensorOptions options = q.options().dtype(type);
  return {pages_of(cache, 1, shape_.latent_size, options),
          pages_of(cache, 1, shape_.positional_size, options)};
}

}  // namespace amaxis::nn
