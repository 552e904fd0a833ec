#include "amaxis/layers/linear.h"

#include <utility>

#include "amaxis/core/internal/profile_range.h"
#include "amaxis/layers/internal/linear_access.h"
#include "amaxis/layers/internal/linear_products.h"

namespace amaxis {

struct Linear::Impl final : Projection<LinearProducts> {
  static constexpr const char* kClassName = "Linear";

  Impl(Context& ctx, const Recipe& given_recipe, std::string given_name, const TensorView& weight,
       const TensorView& bias)
      : Projection(ctx, kClassName, given_recipe, std::move(given_name), weight, bias, {}) {}

  Saved forward(Context& ctx, const TensorView& x, const Output& y, bool training) {
    const auto check = begin(ctx, training ? "forward" : "evaluate");
    const ProfileRange range(ctx, layer_name, training ? "forward" : "evaluate");
    const Matrix input = check.input("x", x).floating().last_axis(masters.inputs()).rows();
    const Destination output =
        masters.check_result(check, "y", y, x.shape().with(-1, masters.outputs()));
    check.apart("y", y.tensor, "x", x);
    follow_optimizer(check, training);
    return project(ctx, input, x.shape(), output, training);
  }

  Saved project(Context& ctx, const Source& x, const Shape& shape, const Destination& y,
                bool training) {
    OperandCopy cast = products.forward(ctx, x, masters.bias_row, y, training);
    if (!training) return {};
    Saved saved;
    saved.x_ = std::move(cast.quantized);
    saved.plain_x_ = std::move(cast.plain);
    saved.x_shape_ = shape;
    saved.stamp_ = stamp(x.matrix().dtype);
    return saved;
  }

  // `dy` is absent if the gradient is not in memory.
  LinearGradients check_gradients(const Check& check, const Saved& saved, const TensorView& dy,
                                  const Gradients& gradients) const {
    if (gradients.bias && !masters.bias) {
      check.refuse("gradients.bias", "none, as the layer has no bias", "a tensor");
    }
    const auto wanted = [&](std::string_view argument, const Output& output, const Shape& shape) {
      check.apart(argument, output.tensor, "dy", dy);
      if (!output) return std::optional<Destination>();
      return std::optional(masters.check_result(check, argument, output, shape));
    };
    const auto& [dx, dw, db] = gradients;
    const LinearGradients results{wanted("gradients.input", dx, saved.x_shape_),
                                  wanted("gradients.weight", dw, masters.weight.shape()),
                                  wanted("gradients.bias", db, {masters.outputs()})};
    check.apart("gradients.weight", dw.tensor, "gradients.input", dx.tensor);
    check.apart("gradients.bias", db.tensor, "gradients.input", dx.tensor);
    check.apart("gradients.bias", db.tensor, "gradients.weight", dw.tensor);
    return results;
  }

  void backward(Context& ctx, const Saved& saved, const Source& dy,
                const LinearGradients& gradients) {
    const Operand x(saved.x_, matrix_of(saved.plain_x_));
    products.backward(ctx, x, saved.stamp_.activations, dy, gradients);
    if (gradients.dw) steps.note_gradient(ctx, gradients.dw->accumulate);
  }
};

Linear::Linear(Context& ctx, const Recipe& recipe, std::string name, const TensorView& weight,
               const TensorView& bias)
    : impl_(std::make_unique<Impl>(ctx, recipe, std::move(name), weight, bias)) {}

Linear::Linear(Linear&&) noexcept = default;

Linear& Linear::operator=(Linear&& other) noexcept {
  if (this == &other) return *this;
  ScaledWeight::pass_links_on(impl_.get(), other.impl_.get());
  impl_ = std::move(other.impl_);
  return *this;
}

Linear::~Linear() = default;

Linear::Saved Linear::forward(Context& ctx, const TensorView& x, const Output& y) {
  return impl_->forward(ctx, x, y, /*training=*/true);
}

void Linear::evaluate(Context& ctx, const TensorView& x, const Output& y) {
  impl_->forward(ctx, x, y, /*training=*/false);
}

void Linear::backward(Context& ctx, const Saved& saved, const TensorView& dy,
                      const Gradients& gradients) {
  const auto check = impl_->begin(ctx, "backward");
  const ProfileRange range(ctx, impl_->name(), "backward");
  impl_->check_saved(check, saved.stamp_);
  const Shape y_shape = saved.x_shape_.with(-1, impl_->masters.outputs());
  const Matrix grad = check.input("dy", dy).floating().shape(y_shape).rows();
  impl_->backward(ctx, saved, grad, impl_->check_gradients(check, saved, dy, gradients));
}

bool Linear::accepts(const Saved& saved) const {
  return impl_->accepts(saved.stamp_);
}

void Linear::freeze_scaling(bool frozen) {
  impl_->products.observes = !frozen;
}

void Linear::weights_changed() {
  impl_->weights_changed();
}

void Linear::weights_replaced(Context& ctx) {
  impl_->weights_replaced(ctx);
}

void Linear::refresh_weight(Context& ctx) {
  impl_->refresh_weight(ctx, nullptr, {});
}

void Linear::rebind(Context& ctx, const TensorView& weight, const TensorView& bias) {
  const ContextClaim claim(ctx, "rebind");
  LinearAccess::prepare_rebind(*this, ctx, weight, bias)();
}

void Linear::cast_shard(Context& ctx, const TensorView& rows, const TensorView& amax,
                        const TensorView& codes) {
  const auto check = impl_->begin(ctx, "cast_shard");
  LinearProducts& products = impl_->products;
  const LayerRecipe& settings = products.state.recipe();
  if (settings.scaling != Scaling::current && settings.scaling != Scaling::delayed) {
    check.refuse("scaling", "current or delayed", to_string(settings.scaling));
  }
  const Matrix shard =
      check.input("rows", rows).floating().rank(2).last_axis(impl_->masters.inputs()).rows();
  const Matrix largest = check.input("amax", amax).dtype(DType::f32).shape({1}).rows();
  check.output("codes", codes).dtype(settings.formats.weight).shape(rows.shape()).rows();
  check.all_apart({{"codes", codes}}, {{"rows", rows}, {"amax", amax}});

  const Operand cast = products.weight_cache.cast_shard(ctx, products.state, shard, largest, codes);
  products.health.measure(ctx, Role::weight, cast.loss_of(shard));
  impl_->has_cast_shard = true;
}

bool Linear::has_cast_shard() const {
  return impl_->has_cast_shard;
}

const std::string& Linear::name() const {
  return impl_->name();
}

const TensorView& Linear::weight() const {
  return impl_->masters.weight;
}

const TensorView& Linear::bias() const {
  return impl_->masters.bias;
}

const Recipe& Linear::recipe() const {
  return impl_->recipe();
}

ScalingState& Linear::scaling() {
  return impl_->products.state;
}

const ScalingState& Linear::scaling() const {
  return impl_->products.state;
}

Linear::Saved LinearAccess::forward_from(Linear& linear, Context& ctx, const Source& x,
                                         const Output& y, bool training) {
  const auto& impl = linear.impl_;
  const auto check = impl->begin(ctx, training ? "forward" : "evaluate");
  const ProfileRange range(ctx, impl->name(), training ? "forward" : "evaluate");
  const Matrix input = x.matrix();
  const Destination output =
      impl->masters.check_result(check, "y", y, {input.rows, impl->masters.outputs()});
  impl->follow_optimizer(check, training);
  return impl->project(ctx, x, {input.rows, input.columns}, output, training);
}

void LinearAccess::backward_from(Linear& linear, Context& ctx, const Linear::Saved& saved,
                                 const Source& dy, const Linear::Gradients& gradients) {
  const auto& impl = linear.impl_;
  const auto check = impl->begin(ctx, "backward");
  const ProfileRange range(ctx, impl->name(), "backward");
  impl->check_saved(check, saved.stamp_);
  impl->backward(ctx, saved, dy, impl->check_gradients(check, saved, {}, gradients));
}

std::function<void()> LinearAccess::prepare_rebind(Linear& linear, Context& ctx,
                                                   const TensorView& weight,
                                                   const TensorView& bias) {
  return linear.impl_->prepare_rebind(ctx, weight, bias);
}

void LinearAccess::watch_owner(Linear& linear, std::function<std::int64_t()> writes) {
  linear.impl_->writes_to_owner = std::move(writes);
}

ScaledWeight& LinearAccess::scaled_weight(Linear& linear) {
  return *linear.impl_.operator->();
}

}  // namespace amaxis
