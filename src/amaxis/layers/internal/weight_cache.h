#pragma once

#include "amaxis/fp8/internal/cast_batch.h"
#include "amaxis/layers/internal/operand.h"

namespace amaxis {

/// A layer's weight as its products read it, cast once and kept until the master changes. The
/// buffers keep their addresses from step to step, unless they are released.
class WeightCache {
 public:
  const Matrix& master() const { return master_; }
  void rebind(const Matrix& master) {
    master_ = master;
    fresh_ = false;
  }
  void mark_stale() { fresh_ = false; }
  bool is_fresh() const { return fresh_; }

  /// Casts now, unless the type to cast to is not known yet. An FP8 cast may join `batch`.
  virtual void refresh(Context& ctx, const ScalingState& state, CastBatch* batch,
                       const AmaxHint& hint) = 0;

  /// Frees the cast. The next one takes new memory.
  virtual void release() = 0;

  /// What the last FP8 cast saw. It counts only once a training pass uses the weight.
  const Observation* observation() const { return observation_.data<Observation>(); }

 protected:
  WeightCache() = default;
  WeightCache(WeightCache&&) = default;
  WeightCache& operator=(WeightCache&&) = default;
  ~WeightCache() = default;

  virtual const TensorView& cast_values() const = 0;

  Matrix master_;
  Tensor observation_;
  bool fresh_ = false;

 private:
  friend class LinearReplay;
};

class MatrixCache final : public WeightCache {
 public:
  MatrixCache() = default;
  MatrixCache(Context& ctx, const Matrix& master, const LayerRecipe& recipe, bool transposed);

  void refresh(Context& ctx, const ScalingState& state, CastBatch* batch,
               const AmaxHint& hint) override;
  void release() override;

  /// Casts `rows` into `codes` as a part of a weight with this `amax`. It keeps the scale and the
  /// observation, for a master that is such codes. Returns the cast, for its health.
  Operand cast_shard(Context& ctx, const ScalingState& state, const Matrix& rows,
                     const Matrix& amax, const TensorView& codes);

  bool reads_master(DType activations) const {
    return !observation_ && master_.dtype == activations;
  }

  /// Casts first if stale. Without FP8 the weight takes the activations' type.
  Operand get(Context& ctx, const ScalingState& state, DType activations);

 private:
  const TensorView& cast_values() const override {
    return cast_.quantized ? cast_.quantized.views().codes : cast_.plain;
  }

  void allocate_codes(Context& ctx, const LayerRecipe& recipe);

  OperandCopy cast_;
  bool transposed_ = false;
  Tensor shard_scale_;  // FP32 [2]: that of the whole weight, and the shard's copy of it
  Tensor primed_;       // i32 [1], always set: it makes a cast take a given scale
};

}  // namespace amaxis
