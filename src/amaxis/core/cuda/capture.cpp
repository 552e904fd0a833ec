#include "amaxis/core/cuda/capture.h"

#include <utility>

#include "amaxis/core/cuda/current_device.h"
#include "amaxis/core/cuda/device.h"
#include "amaxis/core/internal/context_access.h"
#include "amaxis/core/internal/fail.h"
#include "amaxis/core/internal/stream_capture.h"

namespace amaxis::cuda {
namespace {

struct DestroyGraph {
  void operator()(cudaGraph_t graph) const { cudaGraphDestroy(graph); }
};
using OwnedGraph = std::unique_ptr<CUgraph_st, DestroyGraph>;

bool is_legacy(cudaStream_t stream) {
  return stream == nullptr || stream == cudaStreamLegacy;
}

// For calls whose failure the next launch reports.
bool succeeded(cudaError_t status) {
  if (status != cudaSuccess) cudaGetLastError();
  return status == cudaSuccess;
}

class CudaExecutable final : public Executable {
 public:
  explicit CudaExecutable(Context& ctx) : owner_(*impl_of(ctx)), device_(ctx.device()) {}
  CudaExecutable(const CudaExecutable&) = delete;
  CudaExecutable& operator=(const CudaExecutable&) = delete;

  // CUDA lets a launch in flight finish, and the pool reuses its memory in stream order.
  ~CudaExecutable() override {
    const QuietDeviceGuard guard(device_.index());
    const RelaxedCapture relaxed;
    if (executable_ != nullptr) cudaGraphExecDestroy(executable_);
    token_.reset();
    const std::scoped_lock lock(owner_.memory_mutex);
    graph_runtime(owner_, device_)->memory.reclaim(owner_.pool);
  }

  void instantiate(cudaGraph_t graph) {
    check_status(cudaGraphInstantiate(&executable_, graph, 0), "Graph: cudaGraphInstantiate");
  }

  void launch() override {
    const DeviceGuard guard(device_.index());
    check_status(cudaGraphLaunch(executable_, static_cast<cudaStream_t>(owner_.runtime->stream())),
                 "Graph::replay");
  }

  const GraphToken& token() const { return token_; }

 private:
  ContextImpl& owner_;
  Device device_;
  GraphToken token_ = std::make_shared<char>();
  cudaGraphExec_t executable_ = nullptr;
};

// Other threads, such as a data loader's, stay free to call CUDA.
class CaptureScope {
 public:
  CaptureScope(cudaStream_t stream, GraphToken& current, const GraphToken& token)
      : stream_(stream), current_(current) {
    check_status(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal),
                 "Graph: cudaStreamBeginCapture");
    current = token;
  }
  CaptureScope(const CaptureScope&) = delete;
  CaptureScope& operator=(const CaptureScope&) = delete;

  ~CaptureScope() {
    OwnedGraph abandoned;
    if (current_) succeeded(end(abandoned));
  }

  cudaError_t end(OwnedGraph& graph) {
    current_.reset();
    cudaGraph_t ended = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream_, &ended);
    graph.reset(ended);
    return status;
  }

 private:
  cudaStream_t stream_;
  GraphToken& current_;
};

}  // namespace

bool is_captured(cudaStream_t stream) noexcept {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  return !is_legacy(stream) && succeeded(cudaStreamIsCapturing(stream, &status)) &&
         status != cudaStreamCaptureStatusNone;
}

bool is_handle_captured(void* stream) {
  return is_captured(static_cast<cudaStream_t>(stream));
}

// CUDA refuses this question exactly then, and leaves the capture valid.
bool is_blocking_stream_captured() noexcept {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaError_t answer = cudaStreamIsCapturing(cudaStreamLegacy, &status);
  return !succeeded(answer) && answer == cudaErrorStreamCaptureImplicit;
}

std::unique_ptr<Executable> capture_graph(Context& ctx, const std::function<void()>& work,
                                          GraphToken& token) {
  if (is_legacy(stream_of(ctx))) {
    fail("Graph: ctx: expected a stream that CUDA can capture, got the legacy default stream");
  }
  const DeviceGuard guard(ctx.device().index());
  auto executable = std::make_unique<CudaExecutable>(ctx);
  CaptureScope scope(stream_of(ctx), token, executable->token());
  work();
  OwnedGraph graph;
  check_status(scope.end(graph), "Graph: the function made a CUDA call that cannot be captured");
  executable->instantiate(graph.get());
  return executable;
}

GraphToken LoopCaptures::token(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;
  if (is_legacy(stream) || !succeeded(cudaStreamGetCaptureInfo(stream, &status, &id, &graph)) ||
      status != cudaStreamCaptureStatusActive) {
    note_no_capture();
    return nullptr;
  }
  if (id == id_ && !token_.expired()) return token_.lock();

  // Should CUDA not take it, the token is never destroyed, which keeps the graph's memory safe.
  const GraphToken token = std::make_shared<char>();
  const auto destroy = [](void* kept) { delete static_cast<GraphToken*>(kept); };
  cudaUserObject_t object = nullptr;
  if (succeeded(cudaUserObjectCreate(&object, new GraphToken(token), destroy, 1,
                                     cudaUserObjectNoDestructorSync))) {
    succeeded(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove));
  }
  id_ = id;
  token_ = token;
  return token;
}

}  // namespace amaxis::cuda
