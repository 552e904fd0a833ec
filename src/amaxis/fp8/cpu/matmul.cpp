// Each task owns a rectangle of the result and walks k in slabs. A slab of `b` is packed to stay in
// L2 while strips of `a` pass over it. Slabs have a fixed depth, so every sum is added up in the
// same order however the tasks are cut.

#include <algorithm>

#include "amaxis/core/cpu/parallel.h"
#include "amaxis/core/cpu/tiles.h"
#include "amaxis/core/internal/cast_job.h"
#include "amaxis/core/internal/context_impl.h"
#include "amaxis/core/tensor.h"
#include "amaxis/fp8/cpu/matmul_epilogue.h"

namespace amaxis::cpu {
namespace {

constexpr std::int64_t kSlabWords = 256;
constexpr std::int64_t kSlabVectors = 32;  // 512 KiB of packed `b` with AVX-512, half with AVX2
constexpr std::int64_t kPackedRows = 96;   // rows of `a` packed at a time
constexpr std::int64_t kMaxTaskRows = 11 * kPackedRows;
constexpr std::int64_t kLeastThreadedWork = 1 << 18;  // multiply-adds

struct Range {
  std::int64_t begin;
  std::int64_t size;
};

Range piece(std::int64_t begin, std::int64_t size, std::int64_t end) {
  return {begin, std::min(size, end - begin)};
}

struct TaskShape {
  std::int64_t rows;
  std::int64_t columns;
};

// The largest tasks that the caches allow repack least. They are cut further, along their longer
// side, only until the threads get nearly equal shares.
TaskShape choose_task_shape(const MatmulJob& job, const TileLayout& layout, std::int64_t threads) {
  const std::int64_t m = job.c.rows;
  const std::int64_t n = job.c.columns;
  std::int64_t row_cuts = ceil_div(m, kMaxTaskRows);
  std::int64_t column_cuts = ceil_div(n, kSlabVectors * layout.lanes);
  const bool threaded = round_up(m, kTileRows) * n >= kLeastThreadedWork / (job.k + 1);
  while (true) {
    const TaskShape shape{round_up(ceil_div(m, row_cuts), kTileRows),
                          round_up(ceil_div(n, column_cuts), layout.panel_width)};
    const std::int64_t tasks = ceil_div(m, shape.rows) * ceil_div(n, shape.columns);
    const std::int64_t busiest =
        ceil_div(tasks, threads) * std::min(m, shape.rows) * std::min(n, shape.columns);
    const bool balanced = busiest * threads <= m * n + m * n / 16;
    const bool smallest = shape.rows <= kPackedRows && shape.columns <= layout.panel_width;
    if (!threaded || balanced || smallest) return shape;
    const bool cut_rows = shape.columns <= layout.panel_width ||
                          (shape.rows > kPackedRows && shape.rows >= shape.columns);
    ++(cut_rows ? row_cuts : column_cuts);
  }
}

TileSource block_of(const MatmulOperand& operand, Range outer, Range depth) {
  const Matrix& stored = operand.stored;
  const std::int64_t offset = operand.k_major ? outer.begin * stored.row_stride + depth.begin
                                              : depth.begin * stored.row_stride + outer.begin;
  const auto* data = static_cast<const std::byte*>(stored.data);
  return {.data = depth.size > 0 ? data + offset * size_of(stored.dtype) : nullptr,
          .dtype = stored.dtype,
          .outer = outer.size,
          .depth = depth.size,
          .line_stride = depth.size > 0 ? stored.row_stride : 0,
          .depth_contiguous = operand.k_major};
}

class BlockedProduct {
 public:
  BlockedProduct(Context& ctx, const MatmulJob& job)
      : job_(job),
        tiles_(tile_kernels(ctx, job.a.stored.dtype)),
        epilogue_(matmul_epilogue(ctx)),
        slab_depth_(tiles_.pairs ? 2 * kSlabWords : kSlabWords),
        shape_(choose_task_shape(job, tiles_, thread_count(ctx))),
        // An odd number of vectors keeps a tile's rows in different cache sets.
        sums_stride_(shape_.columns + tiles_.lanes),
        left_(ctx, DType::f32, {thread_count(ctx), tiles_.left_size(kPackedRows, slab_depth_)}),
        right_(ctx, DType::f32,
               {thread_count(ctx), tiles_.right_size(shape_.columns, slab_depth_)}),
        sums_(ctx, DType::f32,
              {thread_count(ctx), (one_slab() ? kTileRows : shape_.rows) * sums_stride_}),
        column_scales_(ctx, DType::f32,
                       {thread_count(ctx),
                        job.scales_by_block() ? slab_depth_ / kScaleBlock * shape_.columns : 0}) {}

  const char* name() const { return tiles_.pairs ? "matmul_bf16_dot" : "matmul_fp32_fma"; }
  std::int64_t tasks() const { return row_tasks() * ceil_div(job_.c.columns, shape_.columns); }

  void run(std::int64_t task, int worker) const {
    const Range rows = piece(task % row_tasks() * shape_.rows, shape_.rows, job_.c.rows);
    const Range columns =
        piece(task / row_tasks() * shape_.columns, shape_.columns, job_.c.columns);
    // k = 0 still takes one slab, of no depth, to write the result.
    for (std::int64_t k = 0; k == 0 || k < job_.k; k += slab_depth_) {
      const Range depth = piece(k, slab_depth_, job_.k);
      tiles_.pack_right(tiles_, block_of(job_.b, columns, depth), scratch(right_, worker));
      if (job_.scales_by_block()) pack_column_scales(columns, depth, worker);
      for (std::int64_t row = 0; row < rows.size; row += kPackedRows) {
        const Range packed = piece(rows.begin + row, kPackedRows, rows.begin + rows.size);
        tiles_.pack_left(tiles_, block_of(job_.a, packed, depth), scratch(left_, worker));
        multiply_packed({packed, columns, depth, row}, worker);
      }
    }
  }

 private:
  struct PackedBlock {
    Range rows;
    Range columns;
    Range depth;
    std::int64_t row_in_task;
  };

  // Strip by strip, so that the last slab's sums are written out while they are still in L1.
  void multiply_packed(const PackedBlock& block, int worker) const {
    const std::int64_t left_stride = tiles_.left_stride(block.depth.size);
    for (std::int64_t row = 0; row < block.rows.size; row += kTileRows) {
      const Range strip = piece(row, kTileRows, block.rows.size);
      float* sums = scratch(sums_, worker);
      if (!one_slab()) sums += (block.row_in_task + row) * sums_stride_;
      const TileProduct product{.left = scratch(left_, worker) + row * left_stride,
                                .left_stride = left_stride,
                                .right = scratch(right_, worker),
                                .panel_stride = tiles_.panel_stride(block.depth.size),
                                .rows = strip.size,
                                .columns = block.columns.size,
                                .words = tiles_.words(block.depth.size),
                                .sums = sums,
                                .sums_stride = sums_stride_,
                                .accumulate = block.depth.begin > 0};
      if (job_.scales_by_block() && job_.k > 0) {
        multiply_by_block(product, block.rows.begin + row, block.depth, worker);
      } else {
        tiles_.multiply(product);
      }
      if (block.depth.begin + block.depth.size < job_.k) continue;
      epilogue_(job_, {sums, sums_stride_, block.rows.begin + row, strip.size, block.columns.begin,
                       block.columns.size});
    }
  }

  // To [blocks of the slab, task columns], padded with zeros.
  void pack_column_scales(Range columns, Range depth, int worker) const {
    float* to = scratch(column_scales_, worker);
    for (std::int64_t k = depth.begin; k < depth.begin + depth.size; k += kScaleBlock) {
      for (std::int64_t i = 0; i < shape_.columns; ++i) {
        *to++ = i < columns.size ? job_.b.scales.at(columns.begin + i, k / kScaleBlock) : 0.0f;
      }
    }
  }

  // A strip's slab, one block of k at a time. The sums stay in L1 from one to the next.
  void multiply_by_block(TileProduct product, std::int64_t first_row, Range depth,
                         int worker) const {
    float row_scales[kTileRows] = {};
    product.row_scales = row_scales;
    product.column_scales = scratch(column_scales_, worker);
    for (std::int64_t k = 0; k < depth.size; k += kScaleBlock) {
      for (std::int64_t i = 0; i < product.rows; ++i) {
        row_scales[i] = job_.a.scales.at(first_row + i, (depth.begin + k) / kScaleBlock);
      }
      product.words = tiles_.words(piece(k, kScaleBlock, depth.size).size);
      tiles_.multiply(product);
      product.left += product.words;
      product.right += product.words * tiles_.panel_width;
      product.column_scales += shape_.columns;
      product.accumulate = true;
    }
  }

  bool one_slab() const { return job_.k <= slab_depth_; }
  std::int64_t row_tasks() const { return ceil_div(job_.c.rows, shape_.rows); }
  static float* scratch(const Tensor& per_worker, int worker) {
    return per_worker.data<float>() + worker * per_worker.stride(0);
  }

  const MatmulJob& job_;
  const TileKernels tiles_;
  const Epilogue epilogue_;
  const std::int64_t slab_depth_;
  const TaskShape shape_;
  const std::int64_t sums_stride_;
  const Tensor left_;
  const Tensor right_;
  const Tensor sums_;
  const Tensor column_scales_;
};

}  // namespace

void matmul(Context& ctx, const MatmulJob& job) {
  MatmulJob with_fp32_bias = job;
  Tensor widened_bias;
  if (job.bias.data != nullptr && job.bias.dtype != DType::f32) {
    widened_bias = Tensor(ctx, DType::f32, {job.c.columns});
    with_fp32_bias.bias = {widened_bias.data(), DType::f32, 1, job.c.columns, job.c.columns};
    cast(ctx, CastJob{job.bias, with_fp32_bias.bias});
  }
  const BlockedProduct product(ctx, with_fp32_bias);
  note_kernel(ctx, product.name());
  parallel_for(ctx, product.tasks(),
               [&](std::int64_t task, int worker) { product.run(task, worker); });
}

}  // namespace amaxis::cpu
