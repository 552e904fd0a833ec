#pragma once

// What the attention layers share, which run either on whole sequences or over a paged cache.

#include "amaxis/attention/paged_attention.h"
#include "amaxis/core/internal/check.h"
#include "amaxis/core/tensor.h"
#include "amaxis/ops/rope.h"

namespace amaxis {

/// One token's place in a layer's cache.
struct CacheShape {
  std::int64_t heads;
  std::int64_t k_size;
  std::int64_t v_size;
};

/// How one call's tokens are arranged: in a plan's sequences, or at the ends of cached histories.
struct AttentionBatch {
  const SequencePlan* sequences = nullptr;
  const PagedPlan* paged = nullptr;
  KeyValue cache{};
  const Fp8Cache* fp8 = nullptr;  // if `cache` is its codes

  bool is_cached() const { return paged != nullptr; }
  KeyValue cache_scales() const { return fp8 != nullptr ? fp8->scales : KeyValue{}; }
  std::int64_t tokens() const { return is_cached() ? paged->queries() : sequences->tokens(); }
  Positions positions() const {
    return is_cached() ? Positions(paged->positions()) : Positions(*sequences);
  }
  /// Tells the plan's batch from every other. Steps of decoding have the same shapes, so only this
  /// shows that a plan was updated between forward and backward.
  std::uint64_t identity() const {
    return is_cached() ? paged->version() : sequences->fingerprint();
  }

  /// Refuses a plan that cannot be appended, and a cache that does not suit it and the layer.
  void check_suits(const Check& check, DType dtype, const CacheShape& shape) const;
  /// Refuses a `y` that overlaps the cache.
  void check_spared_by(const Check& check, const TensorView& y) const;
  /// Refuses a plan or a cache other than forward's, which saved these three of its batch.
  void check_same(const Check& check, bool was_cached, std::uint64_t saved_identity,
                  const void* saved_keys) const;
  /// Takes `gradients.cache`, which is absent, or FP32 and apart from the cache.
  void check_cache_gradient(const Check& check, const KeyValue& gradient,
                            const CacheShape& shape) const;

  /// Writes the tokens' rows to the cache.
  void append(Context& ctx, const KeyValue& rows) const;
};

/// Where one backward call sums the cache's gradient: added to the caller's FP32 tensors, or else
/// in memory of its own.
class CacheGradientSums {
 public:
  CacheGradientSums(Context& ctx, const KeyValue& cache, const KeyValue& carried);

  const KeyValue& tensors() const { return tensors_; }
  Output k() const { return own_k_ ? Output(tensors_.k) : accumulate(tensors_.k); }
  Output v() const { return own_k_ ? Output(tensors_.v) : accumulate(tensors_.v); }

 private:
  Tensor own_k_;
  Tensor own_v_;
  KeyValue tensors_;
};

}  // namespace amaxis
