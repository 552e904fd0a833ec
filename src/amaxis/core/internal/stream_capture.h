#pragma once

namespace amaxis::cuda {

/// `stream` is a `cudaStream_t`, for code that has no CUDA headers.
bool is_handle_captured(void* stream);

}  // namespace amaxis::cuda
