// The rules of stream capture, for the calls that they restrict. A refusal also invalidates the
// captures that the call disturbed, as CUDA's does.
#pragma once

#include <cuda_runtime_api.h>

namespace amaxis::emulator {

cudaError_t check_stream(cudaStream_t stream);
bool synchronizes_with_legacy_stream(cudaStream_t stream);

// For what CUDA calls potentially unsafe, such as cudaMalloc: the capture modes decide.
cudaError_t check_unsafe_call(const char* call);
// For a call that no mode allows on a stream that is captured.
cudaError_t check_not_captured(cudaStream_t stream, const char* call);
// For a call that no mode allows while any stream is captured.
cudaError_t check_no_capture(const char* call);
// For any use of a stream. The legacy one is unusable while a blocking stream is captured.
cudaError_t check_implicit_dependency(cudaStream_t stream);

// Waits for all streams, whatever is being captured.
cudaError_t drain_device();

}  // namespace amaxis::emulator
