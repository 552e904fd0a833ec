#include "amaxis/layers/mlp.h"
#include "train/model/sublayer.h"

namespace amaxis::tools {
namespace {

class MlpSublayer final : public Sublayer {
 public:
  MlpSublayer(const Builder& builder, const std::string& name)
      : norm_(builder.gain(name + "_norm")),
        gate_up_(
            builder.matrix(name + ".gate_up", 2 * builder.shape.mlp_width, builder.shape.width)),
        down_(builder.matrix(name + ".down", builder.shape.width, builder.shape.mlp_width)),
        layer_(builder.ctx, builder.recipe, name,
               {.gate_up = gate_up_.value, .down = down_.value, .norm = norm_.value},
               {.epsilon = builder.shape.norm_epsilon}) {}

  void forward(const Pass& pass, const TensorView& stream) override {
    if (!pass.training) return layer_.evaluate(pass.ctx, stream, accumulate(stream));
    saved_ = layer_.forward(pass.ctx, stream, accumulate(stream));
  }

  void backward(const Pass& pass, const TensorView& d_stream) override {
    layer_.backward(pass.ctx, std::exchange(saved_, {}), d_stream,
                    {.input = accumulate(d_stream),
                     .gate_up = pass.gradient(gate_up_),
                     .down = pass.gradient(down_),
                     .norm = pass.gradient(norm_)});
  }

  std::vector<Linear*> linears() override { return layer_.linears(); }

 private:
  Weight norm_;
  Weight gate_up_;
  Weight down_;
  Mlp layer_;
  Mlp::Saved saved_;
};

}  // namespace

std::unique_ptr<Sublayer> make_mlp(const Builder& builder, const std::string& name) {
  return std::make_unique<MlpSublayer>(builder, name);
}

}  // namespace amaxis::tools
