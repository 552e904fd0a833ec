#pragma once

#include <memory>
#include <string>
#include <utility>

#include "amaxis/attention/paged_cache.h"
#include "amaxis/core/sequence_plan.h"
#include "amaxis/layers/linear.h"
#include "train/model/architecture.h"
#include "train/model/parameters.h"

namespace amaxis::tools {

constexpr DType kActivations = DType::bf16;

/// One microbatch's trip through the model.
struct Pass {
  Context& ctx;
  const SequencePlan& plan;
  bool training = false;
  bool accumulates = false;             // adds to the gradients of earlier microbatches
  const PagedPlan* decoding = nullptr;  // the tokens continue those of earlier passes

  Tensor activations(std::int64_t width) const {
    return {ctx, kActivations, {plan.tokens(), width}};
  }
  Output gradient(const Weight& weight) const {
    return accumulates ? accumulate(weight.gradient) : Output(weight.gradient);
  }
};

/// What the parts of a model are made from.
struct Builder {
  Context& ctx;
  const Recipe& recipe;
  const Architecture& shape;
  Parameters& parameters;
};

/// A Linear with its master weight, and what its backward needs from the microbatch in flight.
class Projection {
 public:
  Projection(const Builder& builder, const std::string& name, std::int64_t in, std::int64_t out)
      : Projection(builder, name,
                   builder.parameters.normal(builder.ctx, name + ".weight", {out, in})) {}
  Projection(const Builder& builder, const std::string& name, const Weight& weight)
      : weight_(weight), linear_(builder.ctx, builder.recipe, name, weight_.value) {}

  void forward(const Pass& pass, const TensorView& x, const Output& y) {
    if (!pass.training) return linear_.evaluate(pass.ctx, x, y);
    saved_ = linear_.forward(pass.ctx, x, y);
  }

  Tensor forward(const Pass& pass, const TensorView& x) {
    Tensor y = pass.activations(weight_.value.size(0));
    forward(pass, x, y);
    return y;
  }

  /// Returns dx.
  Tensor backward(const Pass& pass, const TensorView& dy) {
    Tensor dx = pass.activations(weight_.value.size(1));
    linear_.backward(pass.ctx, saved_, dy, {.input = dx, .weight = pass.gradient(weight_)});
    saved_ = {};
    return dx;
  }

  Linear* linear() { return &linear_; }

 private:
  Weight weight_;
  Linear linear_;
  Linear::Saved saved_;
};

/// A token mixer or an MLP, from [tokens, width] to the same. One microbatch is in flight at a
/// time.
class Sublayer : public Layer {
 public:
  virtual void forward(const Pass& pass, const TensorView& x, const Output& y) = 0;
  /// Returns dx.
  virtual Tensor backward(const Pass& pass, const TensorView& dy) = 0;
  /// Forgets what was decoded, and makes room for one new sequence.
  virtual void start_decoding(Context& /*ctx*/, PagedCache& /*cache*/) {}
};

std::unique_ptr<Sublayer> make_mlp(const Builder& builder, const std::string& name);
std::unique_ptr<Sublayer> make_attention_mixer(const Builder& builder, const std::string& name);
std::unique_ptr<Sublayer> make_gated_delta_mixer(const Builder& builder, const std::string& name);
std::unique_ptr<Sublayer> make_kda_mixer(const Builder& builder, const std::string& name);

}  // namespace amaxis::tools
