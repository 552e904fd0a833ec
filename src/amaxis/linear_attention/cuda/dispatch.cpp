#include "amaxis/core/cuda/device.h"
#include "amaxis/core/internal/head_arguments.h"
#include "amaxis/linear_attention/cuda/kernels.h"

namespace amaxis::cuda {
namespace {

bool suits_tensor_cores(const delta::Operands& in) {
  return in.sequences.tokens > 0 && in.q.dtype != DType::f32 && in.k.width <= kMaxMmaKeys &&
         have_whole_groups({in.q, in.k, in.v});
}

struct Family {
  decltype(&prepare_chunks) prepare;
  decltype(&scan_chunks) scan;
  decltype(&scan_chunks_backward) scan_backward;
  decltype(&differentiate_chunks) differentiate;
};

Family choose_family(const Context& ctx, const delta::Operands& in) {
  if (uses_hopper_kernels(ctx) && in.k.width == kHopperHeadSize && in.v.width == kHopperHeadSize) {
    return {hopper_prepare_chunks, hopper_scan_chunks, hopper_scan_chunks_backward,
            hopper_differentiate_chunks};
  }
  return {prepare_chunks, scan_chunks, scan_chunks_backward, differentiate_chunks};
}

// A job whose streams the preparation divides between the tensor cores and the general kernel.
template <class Job>
struct DividedJob {
  DividedJob(Context& ctx, const Job& whole)
      : flags(Tensor::zeros(ctx, DType::i32, {whole.in.streams()})), job(whole) {
    job.in.ill_conditioned = flags.data<int>();
  }

  Tensor flags;
  Job job;
};

}  // namespace

void delta_forward(Context& ctx, const delta::ForwardJob& job) {
  if (!suits_tensor_cores(job.in) || !have_whole_groups({job.out}))
    return general_delta_forward(ctx, job);
  const Family family = choose_family(ctx, job.in);
  const DividedJob divided(ctx, job);
  const Tensor prepared = family.prepare(ctx, divided.job.in, nullptr);
  family.scan(ctx, divided.job, prepared.data());
  general_delta_forward(ctx, divided.job);
}

void delta_backward(Context& ctx, const delta::BackwardJob& job) {
  const delta::Operands& in = job.in;
  if (!suits_tensor_cores(in) ||
      !have_whole_groups({job.dout, job.dq, job.dk, job.dv, in.per_channel() ? job.dg : Heads{}})) {
    return general_delta_backward(ctx, job);
  }
  const Sequences& sequences = in.sequences;
  const bool packed = sequences.offsets != nullptr;
  const Tensor key_pairs(ctx, DType::f32, {in.chunks(), delta::kChunk, delta::kChunk});
  const Tensor dstates(ctx, DType::f32, {in.tiles, in.heads, in.k.width, in.v.width});
  const Tensor du(ctx, DType::f32,
                  {packed ? 1 : sequences.count, packed ? sequences.tokens : sequences.longest,
                   in.heads, in.v.width});
  const DeltaWorkspace workspace{key_pairs.data<float>(), heads_of(dstates), heads_of(du)};

  const Family family = choose_family(ctx, job.in);
  const DividedJob divided(ctx, job);
  const Tensor prepared = family.prepare(ctx, divided.job.in, workspace.key_pairs);
  family.scan_backward(ctx, divided.job, prepared.data(), workspace);
  family.differentiate(ctx, divided.job, prepared.data(), workspace);
  general_delta_backward(ctx, divided.job);
}

}  // namespace amaxis::cuda
