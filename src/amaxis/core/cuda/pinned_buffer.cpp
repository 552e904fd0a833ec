#include "amaxis/core/cuda/pinned_buffer.h"

#include <algorithm>

#include "amaxis/core/cuda/capture.h"
#include "amaxis/core/cuda/device.h"
#include "amaxis/core/internal/fail.h"

namespace amaxis::cuda {
namespace {

struct FreePinned {
  void operator()(void* data) const {
    const RelaxedCapture relaxed;
    cudaFreeHost(data);
  }
};

// The event is never recorded during a capture, so asking about it disturbs none.
class PinnedBuffer final : public HostBuffer {
 public:
  PinnedBuffer(int device, std::int64_t bytes) : device_(device) {
    const DeviceGuard guard(device_);
    const RelaxedCapture relaxed;
    void* data = nullptr;
    const cudaError_t status =
        cudaHostAlloc(&data, std::max<std::int64_t>(bytes, 1), cudaHostAllocDefault);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      fail("out of memory on cpu: asked for a pinned buffer of {} bytes", bytes);
    }
    check_status(status, "cudaHostAlloc");
    data_.reset(data);
    check_status(cudaEventCreateWithFlags(&last_use_, cudaEventDisableTiming), "cudaEventCreate");
  }

  ~PinnedBuffer() override {
    const RelaxedCapture relaxed;
    cudaEventSynchronize(last_use_);
    cudaEventDestroy(last_use_);
  }

  void* data() const override { return data_.get(); }

  void mark_use(void* stream) override {
    const DeviceGuard guard(device_);
    check_status(cudaEventRecord(last_use_, static_cast<cudaStream_t>(stream)), "cudaEventRecord");
  }

  bool ready() const override {
    const RelaxedCapture relaxed;
    const cudaError_t status = cudaEventQuery(last_use_);
    if (status == cudaErrorNotReady) {
      cudaGetLastError();
      return false;
    }
    check_status(status, "cudaEventQuery");
    return true;
  }

  void wait() override {
    const RelaxedCapture relaxed;
    check_status(cudaEventSynchronize(last_use_), "cudaEventSynchronize");
  }

 private:
  int device_;
  std::unique_ptr<void, FreePinned> data_;
  cudaEvent_t last_use_ = nullptr;
};

}  // namespace

std::unique_ptr<HostBuffer> make_pinned_buffer(int device, std::int64_t bytes) {
  return std::make_unique<PinnedBuffer>(device, bytes);
}

}  // namespace amaxis::cuda
