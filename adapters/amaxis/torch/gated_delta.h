#pragma once

#include <torch/nn/pimpl.h>

#include "amaxis/layers/gated_delta.h"
#include "amaxis/torch/fp8_module.h"
#include "amaxis/torch/functions.h"

namespace amaxis::nn {

struct DeltaShape {
  std::int64_t width = 0;
  std::int64_t heads = 0;  ///< value heads
  std::int64_t key_size = 0;
  std::int64_t value_size = 0;
  std::int64_t conv_width = 4;
  std::int64_t gate_rank = 0;  ///< of KDA's two low-rank projections; 0 is `value_size`
};

/// What decoding carries from call to call, as amaxis::GatedDelta::State has it.
struct DeltaState {
  at::Tensor conv;
  at::Tensor delta;
};

/// amaxis::GatedDelta, with its weights as parameters.
class GatedDeltaImpl final : public Fp8Module<GatedDeltaImpl> {
 public:
  GatedDeltaImpl(Recipe recipe, std::string name, const DeltaShape& shape,
                 const amaxis::GatedDelta::Options& options = {});

  /// `x` is [batch, length, width] or [length, width].
  at::Tensor forward(const at::Tensor& x);
  /// `x` is [..., width], with the plan's tokens.
  at::Tensor forward_packed(const SharedSequencePlan& plan, const at::Tensor& x);

  /// The state of this many new sequences, for inputs of this type.
  DeltaState make_state(std::int64_t sequences, at::ScalarType type) const;
  /// `forward` that continues from `state` and moves it on. It needs a NoGradGuard.
  at::Tensor decode(const DeltaState& state, const at::Tensor& x);

  std::vector<at::Tensor> weights() const override {
    return {qkv, gates, conv, a_log, dt_bias, norm, out, z_up, decay_up};
  }

  at::Tensor qkv, gates, conv, a_log, dt_bias, norm, out, z_up, decay_up;

 private:
  void register_weights() override;
  void bind(Context& ctx, std::span<const TensorView> views,
            std::shared_ptr<Layer>& bound) const override;

  DeltaShape shape_;
  amaxis::GatedDelta::Options options_;
  SharedSequencePlan last_plan_;
};
TORCH_MODULE(GatedDelta);

}  // namespace amaxis::nn
