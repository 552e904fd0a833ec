#include "amaxis/layers/mlp.h"

#include "amaxis/core/internal/profile_range.h"
#include "amaxis/layers/internal/borrowed_weights.h"
#include "amaxis/layers/internal/composite.h"
#include "amaxis/layers/internal/linear_access.h"
#include "amaxis/layers/internal/normed_projection.h"
#include "amaxis/layers/internal/operand.h"
#include "amaxis/ops/internal/arguments.h"

namespace amaxis {
namespace {

// `rebind` may bring gathered codes, which the projection checks.
Check::Argument mlp_matrix(const Check& check, std::string_view name, const TensorView& weight) {
  const Check::Argument argument = check.input(name, weight);
  if (!is_fp8(weight.dtype())) argument.floating();
  return argument.rank(2);
}

Mlp::Weights checked_mlp(const Check& check, const Mlp::Weights& weights) {
  const Matrix gate_up = mlp_matrix(check, "weights.gate_up", weights.gate_up).rows();
  if (gate_up.rows % 2 != 0) {
    check.refuse("weights.gate_up", "an even number of rows",
                 "shape " + to_string(weights.gate_up.shape()));
  }
  mlp_matrix(check, "weights.down", weights.down).last_axis(gate_up.rows / 2).rows();
  check_optional_vector(check, "weights.norm", weights.norm, gate_up.columns);
  check_optional_vector(check, "weights.gate_up_bias", weights.gate_up_bias, gate_up.rows);
  check_optional_vector(check, "weights.down_bias", weights.down_bias, weights.down.size(0));
  return weights;
}

GateFunction checked_mlp_gate(const Check& check, GateFunction gate) {
  if (gate > GateFunction::gelu_tanh) {
    check.refuse("gate", "silu, sigmoid, gelu or gelu_tanh",
                 std::to_string(static_cast<int>(gate)));
  }
  return gate;
}

}  // namespace

struct Mlp::Impl {
  static constexpr const char* kClassName = "Mlp";

  Impl(Context& ctx, const Recipe& recipe, const std::string& layer_name, const Weights& borrowed,
       GateFunction function, const RmsNormOptions& options, const Suffixes& suffixes)
      : name(layer_name),
        weights(ctx, checked_mlp(Check(ctx, "Mlp", name), borrowed)),
        epsilon(check_not_negative(Check(ctx, "Mlp", name), "epsilon", options.epsilon)),
        gate(checked_mlp_gate(Check(ctx, "Mlp", name), function)),
        gate_up(weights.add_projection(ctx, recipe, name + suffixes.gate_up, &Weights::gate_up,
                                       &Weights::gate_up_bias)),
        down(weights.add_projection(ctx, recipe, name + suffixes.down, &Weights::down,
                                    &Weights::down_bias)) {}

  NormedProjection normed_gate_up() { return {gate_up, weights.norm, epsilon}; }
  std::int64_t hidden() const { return weights.down.size(1); }
  std::int64_t outputs() const { return weights.down.size(0); }

  Saved forward(Context& ctx, const TensorView& x, const Output& y, bool training) {
    const ProfileRange range(ctx, name, training ? "forward" : "evaluate");
    const Check check(ctx, training ? "forward" : "evaluate", name);
    check.input("weights.gate_up", weights.gate_up);
    const TensorView input = check_any_tokens(check, "x", x, weights.gate_up.size(1));
    const Output output = check_token_result(check, "y", y, x.shape().with(-1, outputs()));
    weights.check_spared_by(check, "y", y.tensor);

    weights.note_call(ctx, name);
    Saved saved;
    saved.x_shape_ = x.shape();
    saved.projected_ = Tensor(ctx, x.dtype(), {input.size(0), 2 * hidden()});
    saved.gate_up_ = normed_gate_up().forward(ctx, input, saved.projected_, training, saved.x_);
    saved.down_ =
        LinearAccess::forward_from(down, ctx, swiglu_of(saved.projected_, gate), output, training);
    return saved;
  }

  void backward(Context& ctx, const Saved& saved, const TensorView& dy,
                const Gradients& gradients) {
    const ProfileRange range(ctx, name, "backward");
    const Check check(ctx, "backward", name);
    check_saved(check, gate_up, saved.gate_up_);
    check_saved(check, down, saved.down_);
    check.input("weights.gate_up", weights.gate_up);
    const Matrix upstream =
        check.input("dy", dy).floating().shape(saved.x_shape_.with(-1, outputs())).rows();
    weights.check_gradients(check, gradients, dy);
    const Output dx = check_token_result(check, "gradients.input", gradients.input, saved.x_shape_,
                                         /*optional=*/true);

    weights.note_call(ctx, name);
    const bool goes_on = dx || gradients.gate_up || gradients.norm || gradients.gate_up_bias;
    const Tensor d_hidden =
        goes_on ? Tensor(ctx, saved.projected_.dtype(), {upstream.rows, hidden()}) : Tensor();
    LinearAccess::backward_from(down, ctx, saved.down_, upstream,
                                {d_hidden, gradients.down, gradients.down_bias});
    if (!goes_on) return;
    const GateGradientRows d_projected{swiglu_of(saved.projected_, gate), matrix_of(d_hidden)};
    normed_gate_up().backward(ctx, saved.gate_up_, saved.x_, d_projected,
                              {dx, gradients.gate_up, gradients.gate_up_bias}, gradients.norm);
  }

  std::string name;
  BorrowedWeights<Mlp> weights;
  float epsilon;
  GateFunction gate;
  Linear& gate_up;
  Linear& down;
};

Mlp::Mlp(Context& ctx, const Recipe& recipe, const std::string& name, const Weights& weights,
         const RmsNormOptions& options)
    : Mlp(ctx, recipe, name, weights, GateFunction::silu, options) {}

Mlp::Mlp(Context& ctx, const Recipe& recipe, const std::string& name, const Weights& weights,
         GateFunction gate, const RmsNormOptions& options)
    : Mlp(ctx, recipe, name, weights, gate, options, {".gate_up", ".down"}) {}

Mlp::Mlp(Context& ctx, const Recipe& recipe, const std::string& name, const Weights& weights,
         GateFunction gate, const RmsNormOptions& options, const Suffixes& suffixes)
    : impl_(std::make_unique<Impl>(ctx, recipe, name, weights, gate, options, suffixes)) {}

Mlp::Mlp(Mlp&&) noexcept = default;
Mlp& Mlp::operator=(Mlp&&) noexcept = default;
Mlp::~Mlp() = default;

Mlp::Saved Mlp::forward(Context& ctx, const TensorView& x, const Output& y) {
  return impl_->forward(ctx, x, y, /*training=*/true);
}

void Mlp::evaluate(Context& ctx, const TensorView& x, const Output& y) {
  impl_->forward(ctx, x, y, /*training=*/false);
}

void Mlp::backward(Context& ctx, const Saved& saved, const TensorView& dy,
                   const Gradients& gradients) {
  impl_->backward(ctx, saved, dy, gradients);
}

void Mlp::rebind(Context& ctx, const Weights& weights) {
  const Check check(ctx, "rebind", impl_->name);
  impl_->weights.check_same_shapes(check, weights);
  impl_->weights.rebind(ctx, checked_mlp(check, weights));
}

std::vector<Linear*> Mlp::linears() {
  return impl_->weights.linears();
}

}  // namespace amaxis
