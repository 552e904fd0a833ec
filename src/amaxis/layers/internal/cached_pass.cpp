#include "amaxis/layers/internal/cached_pass.h"

#include "amaxis/attention/internal/paged_arguments.h"
#include "amaxis/core/internal/head_arguments.h"

namespace amaxis {
namespace {

void check_layer_cache(const Check& check, std::string_view name, const PagedPlan& plan,
                       const KeyValue& cache, DType dtype, const CacheShape& shape) {
  const PagedPlanImpl& tables = flash::check_append_plan(check, plan);
  const Shape keys{tables.pages, tables.page_size, shape.heads, shape.k_size};
  check_heads_result(check, name, cache.k, dtype, keys);
  check_heads_result(check, name, cache.v, dtype, keys.with(-1, shape.v_size));
  check.apart(name, cache.v, "its own keys", cache.k);
}

void check_layer_cache(const Check& check, const PagedPlan& plan, const Fp8Cache& cache,
                       const CacheShape& shape) {
  constexpr std::string_view kCodes = "cache.codes";
  constexpr std::string_view kScales = "cache.scales";
  check_layer_cache(check, kCodes, plan, cache.codes, DType::e4m3, shape);
  for (const TensorView& scales : {cache.scales.k, cache.scales.v}) {
    check.output(kScales, scales);
    check_per_head(check, kScales, scales, cache.codes.k.shape());
  }
  check.all_apart({{kScales, cache.scales.k}, {kScales, cache.scales.v}},
                  {{kCodes, cache.codes.k}, {kCodes, cache.codes.v}});
}

}  // namespace

void AttentionBatch::check_suits(const Check& check, DType dtype, const CacheShape& shape) const {
  if (!is_cached()) {
    check_plan(check, "plan", *sequences, "x", tokens());
  } else if (fp8 != nullptr) {
    check_layer_cache(check, *paged, *fp8, shape);
  } else {
    check_layer_cache(check, "cache", *paged, cache, dtype, shape);
  }
}

void AttentionBatch::check_spared_by(const Check& check, const TensorView& y) const {
  for (const KeyValue& part : {cache, cache_scales()}) {
    check.all_apart({{"y", y}}, {{"cache", part.k}, {"cache", part.v}});
  }
}

void AttentionBatch::check_same(const Check& check, bool was_cached, std::uint64_t saved_identity,
                                const void* saved_keys) const {
  if (was_cached != is_cached() || saved_identity != identity()) {
    check.refuse("plan", "the one that forward had", "another, or one updated since");
  }
  if (saved_keys != cache.k.data()) check.refuse("cache", "the one that forward had", "another");
}

void AttentionBatch::check_cache_gradient(const Check& check, const KeyValue& gradient,
                                          const CacheShape& shape) const {
  constexpr std::string_view kName = "gradients.cache";
  if (!gradient.k && !gradient.v) return;
  if (!is_cached()) check.refuse(kName, "none without a cache", "a tensor");
  check_layer_cache(check, kName, *paged, gradient, DType::f32, shape);
  check.all_apart({{kName, gradient.k}, {kName, gradient.v}},
                  {{"cache", cache.k}, {"cache", cache.v}});
}

void AttentionBatch::append(Context& ctx, const KeyValue& rows) const {
  if (fp8 != nullptr) {
    paged_append(ctx, *paged, rows, *fp8);
  } else {
    paged_append(ctx, *paged, rows, cache);
  }
}

CacheGradientSums::CacheGradientSums(Context& ctx, const KeyValue& cache, const KeyValue& carried)
    : tensors_(carried) {
  if (carried.k) return;
  own_k_ = Tensor(ctx, DType::f32, cache.k.shape());
  own_v_ = Tensor(ctx, DType::f32, cache.v.shape());
  tensors_ = {own_k_, own_v_};
}

}  // namespace amaxis
