// One block takes a sequence and head through its chunks, in FP32, with its matrices in global
// memory.
#include "amaxis/core/cuda/portable_floats.h"
#include "amaxis/core/cuda/reduce.h"
#include "amaxis/linear_attention/cuda/kernels.h"
#include "amaxis/linear_attention/internal/chunk_buffers.h"

namespace amaxis::cuda {
namespace portable {
namespace {

constexpr int kThreads = 256;

// The block's threads. Every step ends at a barrier.
class Team {
 public:
  template <class Visit>
  __device__ void for_each(int rows, int columns, const Visit& visit) const {
    for (int i = threadIdx.x; i < rows * columns; i += kThreads) {
      visit(i / columns, i % columns);
    }
    __syncthreads();
  }

  template <class Visit>
  __device__ void for_each_row(int rows, const Visit& visit) const {
    for_each(rows, 1, [&](int row, int /*column*/) { visit(row); });
  }

  template <class Visit>
  __device__ void for_each_column(int columns, const Visit& visit) const {
    for_each_row(columns, visit);
  }

  // Two sums along each row: add(row, column, sums) makes them, and use(row, first, second) gets
  // them.
  template <class Add, class Use>
  __device__ void sum_rows(int rows, int columns, const Add& add, const Use& use) const {
    for_each_row(rows, [&](int row) {
      float sums[2] = {};
      for (int column = 0; column < columns; ++column) {
        add(row, column, sums);
      }
      use(row, sums[0], sums[1]);
    });
  }

  __device__ void transpose(delta::Rows from, int rows, int columns, delta::Rows to) const {
    for_each(rows, columns, [&](int row, int column) { to[column][row] = from[row][column]; });
  }

  // A thread takes 4 rows of a column, so that each element of `b` is read once for them.
  __device__ AMAXIS_NOINLINE static void multiply(delta::Factor a, delta::Rows b, delta::Rows c,
                                                  delta::Product product) {
    constexpr int kRows = 4;
    Team().for_each(product.rows / kRows, product.columns, [&](int strip, int column) {
      float sums[kRows] = {};
      for (int depth = 0; depth < product.depth; ++depth) {
        unrolled<kRows>(
            [&](int i) { sums[i] += a.at(strip * kRows + i, depth) * b[depth][column]; });
      }
      unrolled<kRows>([&](int i) {
        float& result = c[strip * kRows + i][column];
        result = product.adds ? result + sums[i] : sums[i];
      });
    });
  }
};

// clang-format off
#include "amaxis/linear_attention/internal/chunk_forward-inl.h"
#include "amaxis/linear_attention/internal/chunk_backward-inl.h"
// clang-format on

__device__ bool is_wanted(const delta::Operands& in, std::int64_t stream) {
  return in.ill_conditioned == nullptr || in.ill_conditioned[stream] != 0;
}

__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(delta::ForwardJob job, Matrix memory) {
  const Team team;
  for (std::int64_t stream = blockIdx.x; stream < job.in.streams(); stream += gridDim.x) {
    if (!is_wanted(job.in, stream)) continue;
    ChunkForward(team, job.in, /*backward=*/false, memory.row<float>(blockIdx.x))
        .run(job, {job.in, stream});
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    backward_kernel(delta::BackwardJob job, Matrix memory) {
  const Team team;
  for (std::int64_t stream = blockIdx.x; stream < job.in.streams(); stream += gridDim.x) {
    if (!is_wanted(job.in, stream)) continue;
    ChunkBackward(team, job, memory.row<float>(blockIdx.x)).run({job.in, stream});
  }
}

template <class Job>
void run_streams(Context& ctx, const char* name, void (*kernel)(Job, Matrix), const Job& job,
                 bool backward) {
  const unsigned blocks = striding_grid(ctx, job.in.streams(), 1);
  const std::int64_t size = delta::ChunkBuffers(job.in, backward).size;
  const Tensor memory(ctx, DType::f32, {blocks, size});
  launch(ctx, name, kernel, {blocks, kThreads}, job,
         Matrix{memory.data(), DType::f32, blocks, size, size});
}

}  // namespace
}  // namespace portable

void general_delta_forward(Context& ctx, const delta::ForwardJob& job) {
  portable::run_streams(ctx, "delta_general", portable::forward_kernel, job, /*backward=*/false);
}

void general_delta_backward(Context& ctx, const delta::BackwardJob& job) {
  portable::run_streams(ctx, "delta_general_backward", portable::backward_kernel, job,
                        /*backward=*/true);
}

}  // namespace amaxis::cuda
