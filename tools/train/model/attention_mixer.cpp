#include "amaxis/layers/attention.h"
#include "train/model/sublayer.h"

namespace amaxis::tools {
namespace {

class AttentionMixer final : public Sublayer {
 public:
  AttentionMixer(const Builder& builder, const std::string& name)
      : width_(builder.shape.width),
        qkv_(builder.parameters.normal(builder.ctx, name + ".qkv.weight", {3 * width_, width_})),
        out_(builder.parameters.normal(builder.ctx, name + ".out.weight", {width_, width_})),
        layer_(builder.ctx, builder.recipe, name, {qkv_.value, out_.value},
               {.heads = builder.shape.heads, .deterministic = !builder.shape.nondeterministic}) {}

  void forward(const Pass& pass, const TensorView& x, const Output& y) override {
    if (pass.decoding != nullptr) return layer_.evaluate(pass.ctx, *pass.decoding, cache_, x, y);
    if (!pass.training) return layer_.evaluate(pass.ctx, pass.plan, x, y);
    saved_ = layer_.forward(pass.ctx, pass.plan, x, y);
  }

  Tensor backward(const Pass& pass, const TensorView& dy) override {
    Tensor dx = pass.activations(width_);
    layer_.backward(pass.ctx, pass.plan, std::exchange(saved_, {}), dy,
                    {.input = dx, .qkv = pass.gradient(qkv_), .out = pass.gradient(out_)});
    return dx;
  }

  void start_decoding(Context& ctx, PagedCache& cache) override {
    cache_ = layer_.add_storage(ctx, cache, kActivations);
  }

  std::vector<Linear*> linears() override { return layer_.linears(); }

 private:
  std::int64_t width_;
  Weight qkv_;
  Weight out_;
  Attention layer_;
  Attention::Saved saved_;
  KeyValue cache_;
};

}  // namespace

std::unique_ptr<Sublayer> make_attention_mixer(const Builder& builder, const std::string& name) {
  return std::make_unique<AttentionMixer>(builder, name);
}

}  // namespace amaxis::tools
