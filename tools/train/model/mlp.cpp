#include "amaxis/layers/swiglu.h"
#include "train/model/sublayer.h"

namespace amaxis::tools {
namespace {

// down(SiLU(gate(x)) * up(x)), with gate and up as one projection so that x is cast once.
class Mlp final : public Sublayer {
 public:
  Mlp(const Builder& builder, const std::string& name)
      : hidden_(builder.shape.mlp_width),
        gate_up_(builder, name + ".gate_up", builder.shape.width, 2 * hidden_),
        down_(builder, name + ".down", hidden_, builder.shape.width) {}

  void forward(const Pass& pass, const TensorView& x, const Output& y) override {
    Tensor projected = gate_up_.forward(pass, x);
    const Tensor hidden = pass.activations(hidden_);
    swiglu(pass.ctx, gate(projected), up(projected), hidden);
    down_.forward(pass, hidden, y);
    if (pass.training) projected_ = std::move(projected);
  }

  Tensor backward(const Pass& pass, const TensorView& dy) override {
    const Tensor projected = std::move(projected_);
    const Tensor d_hidden = down_.backward(pass, dy);
    const Tensor d_projected = pass.activations(2 * hidden_);
    swiglu_backward(pass.ctx, gate(projected), up(projected), d_hidden,
                    {.gate = gate(d_projected), .up = up(d_projected)});
    return gate_up_.backward(pass, d_projected);
  }

  std::vector<Linear*> linears() override { return {gate_up_.linear(), down_.linear()}; }

 private:
  TensorView gate(const TensorView& both) const { return both.slice(1, 0, hidden_); }
  TensorView up(const TensorView& both) const { return both.slice(1, hidden_, 2 * hidden_); }

  std::int64_t hidden_;
  Projection gate_up_;
  Projection down_;
  Tensor projected_;  // [tokens, 2 * hidden]
};

}  // namespace

std::unique_ptr<Sublayer> make_mlp(const Builder& builder, const std::string& name) {
  return std::make_unique<Mlp>(builder, name);
}

}  // namespace amaxis::tools
