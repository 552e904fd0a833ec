// How work reaches the emulated device.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>

namespace amaxis::emulator {

// A borrowed callable. Unlike std::function it never allocates.
class Callback {
 public:
  Callback() = default;
  template <class Function>
  explicit Callback(const Function& function)
      : function_(&function), call_([](const void* f) { (*static_cast<const Function*>(f))(); }) {}

  __attribute__((always_inline)) void operator()() const { call_(function_); }

 private:
  const void* function_ = nullptr;
  void (*call_)(const void*) = nullptr;
};

struct KernelLaunch {
  const void* kernel = nullptr;
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  bool has_host_pointer = false;
};

// Checks a launch against the device's limits.
cudaError_t admit(const KernelLaunch& launch);

// Runs `thread_body` once for every thread of the grid.
cudaError_t run_grid(const KernelLaunch& launch, Callback thread_body);

cudaError_t run_on_stream(cudaStream_t stream, Callback work);

using GraphNode = std::function<cudaError_t()>;
bool is_captured(cudaStream_t stream);
cudaError_t add_graph_node(cudaStream_t stream, GraphNode node);
// Whether the work that is running belongs to a graph.
bool is_replaying();

// Refuses a launch whose arguments have been freed since its capture.
cudaError_t refuse_freed_arguments();

// Every kernel, copy and matmul passes through here, as a closure that owns its arguments and
// returns a cudaError_t. It runs at once, unless the stream is captured: then the graph gets a
// copy.
template <class Work>
cudaError_t enqueue(cudaStream_t stream, const Work& work) {
  if (is_captured(stream)) return add_graph_node(stream, work);
  cudaError_t outcome = cudaSuccess;
  const auto run = [&] { outcome = work(); };
  const cudaError_t refusal = run_on_stream(stream, Callback(run));
  return refusal != cudaSuccess ? refusal : outcome;
}

// Fills the first `bytes` of a device allocation with NaN, and puts the rest out of bounds.
void set_usable_bytes(void* allocation, size_t bytes);

// Whether a pointer argument is neither null nor visible to the device.
bool is_host_pointer(const void* argument);

// Whether an 8-byte word of a struct argument is the address of ordinary host memory. Words that
// differ in `without_padding` are no pointers.
bool contains_host_address(const void* argument, const void* without_padding, size_t bytes);

}  // namespace amaxis::emulator
