// A block holds 32 columns of one state in registers. Four lanes share a column, each with every
// fourth channel.
#include "amaxis/core/cuda/portable_floats.h"
#include "amaxis/core/cuda/reduce.h"
#include "amaxis/linear_attention/internal/job.h"

namespace amaxis::cuda {
namespace {

constexpr int kSharers = 4;
constexpr int kBlockColumns = 32;
constexpr int kThreads = kSharers * kBlockColumns;

__device__ __forceinline__ float sum_over_sharers(float value) {
  value += __shfl_xor_sync(kFullWarp, value, 1);
  return value + __shfl_xor_sync(kFullWarp, value, 2);
}

template <int Keys>
struct Token {
  float q[Keys];
  float k[Keys];
  float gate[Keys];

  // All threads must call.
  __device__ void fetch(const delta::Operands& in, const delta::Chunk& start, int index) {
    __syncthreads();
    for (int c = threadIdx.x; c < Keys; c += kThreads) {
      q[c] = portable::fetch(in.q, start.key_place(index), c);
      k[c] = portable::fetch(in.k, start.key_place(index), c);
      gate[c] = expf(portable::fetch(in.g, start.place(index), in.per_channel() ? c : 0));
    }
    __syncthreads();
  }
};

template <int Keys>
__global__ void __launch_bounds__(kThreads, 1) recurrent_kernel(delta::RecurrentJob job) {
  constexpr int kHeld = Keys / kSharers;
  __shared__ Token<Keys> token;
  const delta::Operands& in = job.in;
  const delta::Stream stream(in, blockIdx.x);
  const delta::RecurrentJob::Run run = job.run_of(stream);
  const int column = blockIdx.y * kBlockColumns + threadIdx.x / kSharers;
  const auto channel = [](int held) {
    return held * kSharers + static_cast<int>(threadIdx.x % kSharers);
  };
  const auto exists = [&](int held) { return column < in.v.width && channel(held) < in.k.width; };

  float state[kHeld];
  unrolled<kHeld>([&](int i) {
    state[i] = run.valid ? 0.0f : NAN;
    if (!run.valid || !run.state || !exists(i)) return;
    state[i] =
        run.state.at<const float>(run.state_place)[channel(i) * run.state.head_stride + column];
  });
  for (int index = 0; index < run.tokens; ++index) {
    const Place place = run.start.place(index);
    const float v = portable::fetch(in.v, place, column);
    const float beta = *in.beta.at<const float>(place);
    token.fetch(in, run.start, index);
    float read = 0.0f;
    unrolled<kHeld>([&](int i) {
      state[i] *= token.gate[channel(i)];
      read += state[i] * token.k[channel(i)];
    });
    const float u = beta * (v - sum_over_sharers(read));
    float out = 0.0f;
    unrolled<kHeld>([&](int i) {
      state[i] += token.k[channel(i)] * u;
      out += state[i] * token.q[channel(i)];
    });
    out = in.scale * sum_over_sharers(out);
    if (job.out && channel(0) == 0) portable::deliver(out, job.out, place, column);
  }
  if (!job.final_state) return;
  unrolled<kHeld>([&](int i) {
    if (exists(i)) job.final_state.at<float>(stream.state_place(channel(i)))[column] = state[i];
  });
}

}  // namespace

void delta_recurrent(Context& ctx, const delta::RecurrentJob& job) {
  const int keys = job.in.k.width;
  const dim3 grid(linear_grid(job.in.streams()), ceil_div(job.in.v.width, kBlockColumns));
  launch(ctx, "delta_recurrent",
         keys <= 64    ? recurrent_kernel<64>
         : keys <= 128 ? recurrent_kernel<128>
                       : recurrent_kernel<256>,
         {grid, kThreads}, job);
}

}  // namespace amaxis::cuda
