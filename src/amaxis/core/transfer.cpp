#include "amaxis/core/transfer.h"

#include "amaxis/core/internal/check.h"
#include "amaxis/core/internal/context_impl.h"

namespace amaxis {

struct Transfer::Impl {
  std::shared_ptr<Context::Impl> owner;
  std::unique_ptr<HostBuffer> buffer;
  TensorView view;
};

Transfer::Transfer(Context& ctx, DType dtype, const Shape& shape)
    : impl_(std::make_unique<Impl>()) {
  impl_->owner = ctx.impl();
  impl_->buffer = runtime(ctx).make_host_buffer(shape.elements() * size_of(dtype));
  impl_->view = TensorView(impl_->buffer->data(), dtype, Device::cpu(), shape);
}

Transfer::Transfer(Transfer&&) noexcept = default;
Transfer& Transfer::operator=(Transfer&&) noexcept = default;
Transfer::~Transfer() = default;

void Transfer::upload(Context& ctx, const TensorView& to) {
  const TensorView& from = impl_->view;
  Check(ctx, "Transfer::upload").output("to", to).like(from).contiguous();
  if (to.bytes() == 0) return;
  runtime(ctx).copy(to.data(), from.data(), to.bytes());
  impl_->buffer->mark_use(ctx.stream());
}

void Transfer::download(Context& ctx, const TensorView& from) {
  const TensorView& to = impl_->view;
  Check(ctx, "Transfer::download").input("from", from).like(to).contiguous();
  if (from.bytes() == 0) return;
  runtime(ctx).copy(to.data(), from.data(), from.bytes());
  impl_->buffer->mark_use(ctx.stream());
}

bool Transfer::ready() const {
  return impl_->buffer->ready();
}

const TensorView& Transfer::host() {
  impl_->buffer->wait();
  return impl_->view;
}

}  // namespace amaxis
