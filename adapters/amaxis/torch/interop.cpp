#include "amaxis/torch/interop.h"

#include <ATen/Parallel.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>
#include <map>
#include <tuple>

#include "amaxis/core/error.h"
#include "amaxis/torch/internal/stream_order.h"

namespace amaxis::nn {
namespace {

std::atomic chosen_kernels{CudaKernels::automatic};

Device device_of(at::Device device) {
  if (device.is_cpu()) return Device::cpu();
  if (!device.is_cuda()) throw Error("expected the CPU or a CUDA device, got " + device.str());
  if (device.has_index()) return Device::cuda(device.index());
  return Device::cuda(c10::impl::VirtualGuardImpl(at::kCUDA).getDevice().index());
}

DType dtype_of(at::ScalarType type) {
  switch (type) {
    case at::kFloat: return DType::f32;
    case at::kHalf: return DType::f16;
    case at::kBFloat16: return DType::bf16;
    case at::kFloat8_e4m3fn: return DType::e4m3;
    case at::kFloat8_e5m2: return DType::e5m2;
    case at::kByte: return DType::u8;
    case at::kInt: return DType::i32;
    case at::kLong: return DType::i64;
    default:
      throw Error(std::string("expected a Float, Half or BFloat16 tensor, got ") +
                  c10::toString(type));
  }
}

}  // namespace

TensorView view_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  if (tensor.layout() != at::kStrided)
    throw Error("expected a dense tensor, got a sparse or nested one");
  if (tensor.key_set().has(c10::DispatchKey::Python))
    throw Error("expected a plain tensor, got a subclass such as DTensor");
  const auto shape_of = [](at::IntArrayRef sizes) {
    return Shape(std::span(sizes.data(), sizes.size()));
  };
  const Device device = device_of(tensor.device());
  return {tensor.data_ptr(), dtype_of(tensor.scalar_type()), device, shape_of(tensor.sizes()),
          shape_of(tensor.strides())};
}

Context& current_context(at::Device device) {
  const Device own = device_of(device);
  ContextOptions options{.cuda_kernels = chosen_kernels};
  if (own.is_cuda()) device.set_index(static_cast<at::DeviceIndex>(own.index()));
  const c10::Stream stream = use_current_stream(device);
  if (own.is_cuda()) {
    options.stream = stream.native_handle();
  } else {
    options.threads = at::get_num_threads();
  }
  // One thread at a time may use a context, and autograd has threads of its own.
  using Key = std::tuple<bool, int, int, c10::StreamId, CudaKernels>;
  thread_local std::map<Key, std::unique_ptr<Context>> contexts;
  std::unique_ptr<Context>& context =
      contexts[{own.is_cuda(), own.index(), options.threads, stream.id(), options.cuda_kernels}];
  if (!context) {
    const c10::DeviceGuard guard(device);  // a new context makes its device current
    options.allocator = make_stream_allocator(device);
    context = std::make_unique<Context>(own, options);
  }
  return *context;
}

void set_cuda_kernels(CudaKernels kernels) {
  chosen_kernels = kernels;
}

}  // namespace amaxis::nn
