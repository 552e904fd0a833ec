#include "amaxis/core/tensor.h"

#include <utility>

#include "amaxis/core/copy.h"
#include "amaxis/core/internal/context_impl.h"

namespace amaxis {

Tensor::Tensor(Context& ctx, DType dtype, const Shape& shape)
    : TensorView(ctx.impl()->pool.allocate(shape.elements() * size_of(dtype)), dtype, ctx.device(),
                 shape),
      owner_(ctx.impl()) {}

Tensor Tensor::zeros(Context& ctx, DType dtype, const Shape& shape) {
  Tensor tensor(ctx, dtype, shape);
  zero(ctx, tensor);
  return tensor;
}

Tensor::Tensor(Tensor&& other) noexcept
    : TensorView(std::exchange<TensorView>(other, {})), owner_(std::move(other.owner_)) {}

Tensor& Tensor::operator=(Tensor&& other) noexcept {
  if (this != &other) {
    release();
    TensorView::operator=(std::exchange<TensorView>(other, {}));
    owner_ = std::move(other.owner_);
  }
  return *this;
}

Tensor::~Tensor() {
  release();
}

void Tensor::release() noexcept {
  if (owner_) owner_->pool.deallocate(data(), bytes());
}

}  // namespace amaxis
