// The runtime's stand-in records and replays graphs, and refuses what CUDA refuses meanwhile.
#include <gtest/gtest.h>

#include <functional>
#include <thread>

#include "amaxis/core/cuda/hw/launch.h"
#include "emulator_fixture.h"

namespace amaxis::emulator {
namespace {

namespace hw = cuda::hw;

__global__ void add(int* total, int amount) {
  *total += amount;
}

class EmulatedCapture : public EmulatorTest {
 protected:
  EmulatedCapture() { cudaStreamCreateWithFlags(&stream_, cudaStreamDefault); }
  ~EmulatedCapture() override {
    if (executable_ != nullptr) cudaGraphExecDestroy(executable_);
    cudaStreamDestroy(stream_);
  }

  void begin(cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal) {
    EXPECT_EQ(cudaStreamBeginCapture(stream_, mode), cudaSuccess);
  }

  cudaError_t end() {
    cudaGraph_t graph = nullptr;
    if (const cudaError_t error = cudaStreamEndCapture(stream_, &graph)) return error;
    if (executable_ != nullptr) cudaGraphExecDestroy(executable_);
    EXPECT_EQ(cudaGraphInstantiate(&executable_, graph, 0), cudaSuccess);
    return cudaGraphDestroy(graph);
  }

  cudaStreamCaptureStatus status() {
    cudaStreamCaptureStatus result = cudaStreamCaptureStatusNone;
    EXPECT_EQ(cudaStreamIsCapturing(stream_, &result), cudaSuccess);
    return result;
  }

  static int read(const int* device) {
    int value = 0;
    EXPECT_EQ(cudaMemcpy(&value, device, sizeof value, cudaMemcpyDeviceToHost), cudaSuccess);
    return value;
  }

  cudaStream_t stream_ = nullptr;
  cudaGraphExec_t executable_ = nullptr;
};

TEST_F(EmulatedCapture, WorkRunsAtEachLaunchAndNotAtTheCapture) {
  int* values = allocate<int>(3);
  cudaMemsetAsync(values, 0, 3 * sizeof(int));
  begin();
  EXPECT_EQ(status(), cudaStreamCaptureStatusActive);
  cudaMemsetAsync(values + 1, 0, sizeof(int), stream_);
  hw::launch(add, 1, 1, 0, stream_, values, 5);
  hw::launch(add, 1, 1, 0, stream_, values + 1, 7);
  cudaMemcpyAsync(values + 2, values, sizeof(int), cudaMemcpyDeviceToDevice, stream_);
  ASSERT_EQ(end(), cudaSuccess);
  EXPECT_EQ(status(), cudaStreamCaptureStatusNone);
  EXPECT_EQ(read(values), 0);

  EXPECT_EQ(cudaGraphLaunch(executable_, stream_), cudaSuccess);
  EXPECT_EQ(cudaGraphLaunch(executable_, nullptr), cudaSuccess);
  EXPECT_EQ(read(values + 1), 7);
  EXPECT_EQ(read(values + 2), 10);
}

TEST_F(EmulatedCapture, APinnedCopyReadsTheHostAtEachLaunch) {
  int* device = allocate<int>(1);
  int* pinned = nullptr;
  ASSERT_EQ(cudaMallocHost(&pinned, sizeof(int)), cudaSuccess);
  begin();
  cudaMemcpyAsync(device, pinned, sizeof(int), cudaMemcpyHostToDevice, stream_);
  ASSERT_EQ(end(), cudaSuccess);
  for (const int value : {3, 4}) {
    *pinned = value;
    cudaGraphLaunch(executable_, stream_);
    EXPECT_EQ(cudaStreamSynchronize(stream_), cudaSuccess);
    EXPECT_EQ(read(device), value);
  }
  cudaFreeHost(pinned);
}

TEST_F(EmulatedCapture, WaitsAndTheLegacyStreamInvalidateEvenARelaxedCapture) {
  int* device = allocate<int>(1);
  int host = 0;
  cudaEvent_t event = nullptr;
  cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  const std::pair<cudaError_t, std::function<cudaError_t()>> calls[] = {
      {cudaErrorStreamCaptureUnsupported, [&] { return cudaStreamSynchronize(stream_); }},
      {cudaErrorStreamCaptureUnsupported, [&] { return cudaDeviceSynchronize(); }},
      {cudaErrorStreamCaptureUnsupported,
       [&] { return cudaMemcpyAsync(&host, device, 4, cudaMemcpyDeviceToHost, stream_); }},
      {cudaErrorStreamCaptureImplicit, [&] { return cudaMemsetAsync(device, 0, 4, nullptr); }},
      {cudaErrorCapturedEvent, [&] {
         cudaEventRecord(event, stream_);
         return cudaEventQuery(event);
       }}};
  for (const auto& [error, call] : calls) {
    begin(cudaStreamCaptureModeRelaxed);
    EXPECT_EQ(call(), error);
    EXPECT_EQ(status(), cudaStreamCaptureStatusInvalidated);
    EXPECT_EQ(hw::launch(add, 1, 1, 0, stream_, device, 1), cudaErrorStreamCaptureInvalidated);
    EXPECT_EQ(end(), cudaErrorStreamCaptureInvalidated);
    EXPECT_EQ(cudaStreamSynchronize(stream_), cudaSuccess);
  }
  cudaEventDestroy(event);
}

TEST_F(EmulatedCapture, TheModesDecideWhoMayAllocate) {
  const auto may_allocate = [&](cudaStreamCaptureMode capture, cudaStreamCaptureMode thread,
                                bool elsewhere) {
    void* data = nullptr;
    const auto try_it = [&] {
      cudaThreadExchangeStreamCaptureMode(&thread);
      cudaMalloc(&data, 4);
      cudaThreadExchangeStreamCaptureMode(&thread);
    };
    begin(capture);
    elsewhere ? std::thread(try_it).join() : try_it();
    EXPECT_EQ(end() == cudaSuccess, data != nullptr);
    cudaFree(data);
    return data != nullptr;
  };
  constexpr auto kGlobal = cudaStreamCaptureModeGlobal;
  constexpr auto kLocal = cudaStreamCaptureModeThreadLocal;
  constexpr auto kRelaxed = cudaStreamCaptureModeRelaxed;
  EXPECT_FALSE(may_allocate(kGlobal, kGlobal, /*elsewhere=*/false));
  EXPECT_FALSE(may_allocate(kLocal, kGlobal, /*elsewhere=*/false));
  EXPECT_TRUE(may_allocate(kRelaxed, kGlobal, /*elsewhere=*/false));
  EXPECT_TRUE(may_allocate(kGlobal, kRelaxed, /*elsewhere=*/false));
  EXPECT_FALSE(may_allocate(kGlobal, kGlobal, /*elsewhere=*/true));
  EXPECT_TRUE(may_allocate(kGlobal, kLocal, /*elsewhere=*/true));
  EXPECT_TRUE(may_allocate(kLocal, kGlobal, /*elsewhere=*/true));

  int* device = allocate<int>(1);
  begin();
  EXPECT_EQ(cudaFree(device), cudaErrorStreamCaptureUnsupported);
  EXPECT_EQ(end(), cudaErrorStreamCaptureInvalidated);
}

TEST_F(EmulatedCapture, RefusesTheLegacyStreamAndUnmatchedCalls) {
  EXPECT_EQ(cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeGlobal),
            cudaErrorStreamCaptureUnsupported);
  EXPECT_EQ(end(), cudaErrorIllegalState);
  begin();
  EXPECT_EQ(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), cudaErrorIllegalState);
  std::thread([&] { EXPECT_EQ(end(), cudaErrorStreamCaptureWrongThread); }).join();
  EXPECT_EQ(end(), cudaSuccess);
}

TEST_F(EmulatedCapture, ALaunchOnFreedMemoryIsRefused) {
  int* device = nullptr;
  ASSERT_EQ(cudaMalloc(&device, sizeof(int)), cudaSuccess);
  begin();
  hw::launch(add, 1, 1, 0, stream_, device, 1);
  ASSERT_EQ(end(), cudaSuccess);
  cudaFree(device);
  EXPECT_EQ(cudaGraphLaunch(executable_, stream_), cudaErrorIllegalAddress);
  EXPECT_TRUE(refused_for("freed memory"));
}

}  // namespace
}  // namespace amaxis::emulator
