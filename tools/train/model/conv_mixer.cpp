#include "amaxis/layers/short_conv.h"
#include "train/model/sublayer.h"

namespace amaxis::tools {
namespace {

// Mixes each token with the three before it: a causal depthwise convolution between projections.
class ConvMixer final : public Sublayer {
 public:
  ConvMixer(const Builder& builder, const std::string& name)
      : width_(builder.shape.width),
        in_(builder, name + ".in", width_, width_),
        taps_(builder.parameters.normal(builder.ctx, name + ".taps", {width_, 4}, 0.3f)),
        out_(builder, name + ".out", width_, width_) {}

  void forward(const Pass& pass, const TensorView& x, const Output& y) override {
    Tensor projected = in_.forward(pass, x);
    const Tensor mixed = pass.activations(width_);
    short_conv(pass.ctx, pass.plan, projected, taps_.value, mixed);
    out_.forward(pass, mixed, y);
    if (pass.training) projected_ = std::move(projected);
  }

  Tensor backward(const Pass& pass, const TensorView& dy) override {
    const Tensor projected = std::move(projected_);
    const Tensor d_mixed = out_.backward(pass, dy);
    const Tensor d_projected = pass.activations(width_);
    short_conv_backward(pass.ctx, pass.plan, projected, taps_.value, d_mixed,
                        {.input = d_projected, .weight = pass.gradient(taps_)});
    return in_.backward(pass, d_projected);
  }

  std::vector<Linear*> linears() override { return {in_.linear(), out_.linear()}; }

 private:
  std::int64_t width_;
  Projection in_;
  Weight taps_;
  Projection out_;
  Tensor projected_;
};

}  // namespace

std::unique_ptr<Sublayer> make_conv_mixer(const Builder& builder, const std::string& name) {
  return std::make_unique<ConvMixer>(builder, name);
}

}  // namespace amaxis::tools
