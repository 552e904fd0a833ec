// The CUDA kernels of the chunked delta rule, as dispatch.cpp sees them.
#pragma once

#include "amaxis/core/tensor.h"
#include "amaxis/linear_attention/internal/job.h"

namespace amaxis::cuda {

// FP32 arithmetic, for any type, size and alignment. If the job marks ill-conditioned streams, only
// for those.
void general_delta_forward(Context& ctx, const delta::ForwardJob& job);
void general_delta_backward(Context& ctx, const delta::BackwardJob& job);

// The tensor-core kernels take 16-bit heads in whole groups of 8, with K up to this.
inline constexpr int kMaxMmaKeys = 128;

// What the reverse scan and the preparation leave for the last kernel of backward. All are FP32.
struct DeltaWorkspace {
  float* key_pairs;  // [chunks, 64, 64]: k i · k j, decayed between them
  Heads dstates;     // the gradient of the state after each chunk
  Heads du;          // shaped as v
};

// Returns one `Prepared` for each chunk, and marks the ill-conditioned streams, which the other
// three skip. `key_pairs` may be null.
Tensor prepare_chunks(Context& ctx, const delta::Operands& in, float* key_pairs);
void scan_chunks(Context& ctx, const delta::ForwardJob& job, const void* prepared);
void scan_chunks_backward(Context& ctx, const delta::BackwardJob& job, const void* prepared,
                          const DeltaWorkspace& workspace);
void differentiate_chunks(Context& ctx, const delta::BackwardJob& job, const void* prepared,
                          const DeltaWorkspace& workspace);

// The same four on wgmma, where K and V are both this. Each can stand in for its counterpart alone.
inline constexpr int kHopperHeadSize = 128;

Tensor hopper_prepare_chunks(Context& ctx, const delta::Operands& in, float* key_pairs);
void hopper_scan_chunks(Context& ctx, const delta::ForwardJob& job, const void* prepared);
void hopper_scan_chunks_backward(Context& ctx, const delta::BackwardJob& job, const void* prepared,
                                 const DeltaWorkspace& workspace);
void hopper_differentiate_chunks(Context& ctx, const delta::BackwardJob& job, const void* prepared,
                                 const DeltaWorkspace& workspace);

}  // namespace amaxis::cuda
