#include "amaxis/torch/linear.h"

#include "amaxis/layers/linear.h"
#include "amaxis/torch/internal/layer_call.h"

namespace amaxis::nn {

LinearImpl::LinearImpl(Recipe recipe, std::string name, const torch::nn::LinearOptions& options)
    : LinearImpl(std::move(recipe), std::move(name), torch::nn::Linear(options)) {}

LinearImpl::LinearImpl(Recipe recipe, std::string name, const torch::nn::Linear& original)
    : LinearImpl(std::move(recipe), std::move(name), original->weight, original->bias) {}

LinearImpl::LinearImpl(Recipe recipe, std::string name, const at::Tensor& matrix,
                       const at::Tensor& offsets)
    : Fp8Module(std::move(recipe), std::move(name)),
      options_(torch::nn::LinearOptions(matrix.size(1), matrix.size(0)).bias(offsets.defined())) {
  adopt(matrix, offsets);
}

void LinearImpl::register_weights() {
  const torch::nn::LinearImpl fresh(options_);
  adopt(fresh.weight, fresh.bias);
}

void LinearImpl::adopt(const at::Tensor& matrix, const at::Tensor& offsets) {
  weight = register_parameter("weight", matrix, matrix.requires_grad());
  bias = register_parameter("bias", offsets, offsets.defined() && offsets.requires_grad());
}

void LinearImpl::bind(Context& ctx, std::span<const TensorView> views,
                      std::shared_ptr<Layer>& bound) const {
  if (bound) return static_cast<amaxis::Linear&>(*bound).rebind(ctx, views[0], views[1]);
  bound = std::make_shared<amaxis::Linear>(ctx, recipe_, layer_name_, views[0], views[1]);
}

at::Tensor LinearImpl::forward(const at::Tensor& x) {
  return run_layer({*this, is_training(), weight.size(0)}, x, forward_of<amaxis::Linear>());
}

}  // namespace amaxis::nn
