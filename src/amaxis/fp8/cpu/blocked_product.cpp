#include "amaxis/fp8/cpu/blocked_product.h"

#include "amaxis/core/cpu/runtime.h"

namespace amaxis::cpu {
namespace {

constexpr std::int64_t kRun = ScaleFormat::kRun;

// MXFP8's scales go into the operands as they are packed. Others along k multiply sums.
bool scales_sums_by_run(const MatmulJob& job) {
  return job.scales_by_block() && !job.is_mxfp8();
}

// The tile registers take 32 of depth at a time, and are no faster on a half of that.
TileKernels choose_kernels(const Context& ctx, const MatmulJob& job) {
  const bool shallow = target_of(ctx).engine == Engine::amx && job.k <= 16;
  return tile_kernels(ctx, shallow ? DType::f32 : job.a.stored.dtype);
}

struct Range {
  std::int64_t begin;
  std::int64_t size;

  std::int64_t end() const { return begin + size; }
};

Range piece(std::int64_t begin, std::int64_t size, std::int64_t end) {
  return {begin, std::min(size, end - begin)};
}

std::int64_t count_strips(TaskShape part, const TileLayout& layout, const Blocking& blocking) {
  return ceil_div(part.rows, layout.strip_rows()) * ceil_div(part.columns, blocking.strip_columns);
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

Region region_of(std::span<const float> sums) {
  const std::span bytes = std::as_bytes(sums);
  return {.data = bytes.data(), .rows = 1, .row_bytes = std::ssize(bytes)};
}

// Part `index` of `parts` of a block's lines.
Region share_of(const TileSource& block, std::int64_t index, std::int64_t parts) {
  const std::int64_t element = size_of(block.dtype);
  const std::int64_t lines = block.depth_contiguous ? block.outer : block.depth;
  const std::int64_t first = lines * index / parts;
  return {.data = static_cast<const std::byte*>(block.data) + first * block.line_stride * element,
          .rows = lines * (index + 1) / parts - first,
          .row_bytes = (block.depth_contiguous ? block.depth : block.outer) * element,
          .stride = block.line_stride * element};
}

// What a strip asks to have prefetched: its result, the next sums, and some of the next rows of
// `a`.
class Upcoming {
 public:
  void add(const Region& region) {
    if (region.rows > 0 && region.row_bytes > 0) regions_[count_++] = region;
  }
  std::span<const Region> regions() const { return {regions_, count_}; }

 private:
  Region regions_[3];
  std::size_t count_ = 0;
};

}  // namespace

Blocking Blocking::of(const Context& ctx, const MatmulJob& job) {
  const TileKernels tiles = choose_kernels(ctx, job);
  if (!tiles.is_amx()) {
    // 512 KiB of packed `b` with AVX-512, and half with AVX2.
    const std::int64_t columns = 32 * tiles.lanes;
    return {.tiles = tiles,
            .slab_depth = tiles.pairs() ? 512 : 256,
            .slab_columns = columns,
            .packed_rows = 16 * kTileRows,
            .max_task_rows = 176 * kTileRows,
            .strip_columns = columns,
            .least_threaded_work = 1 << 18};
  }
  // A CPU with AMX has 2 MiB of L2, and a slab takes half. The wider it is, the less often `a` is
  // packed, which costs twice as much if that is a transposition.
  constexpr std::int64_t kSlabElements = 512 << 10;
  constexpr std::int64_t kKeptSums = 1 << 20;  // between slabs
  const std::int64_t slabs = ceil_div(job.k, job.a.k_major ? 1024 : 512);
  const std::int64_t depth = round_up(ceil_div(job.k, slabs), kRun);
  const std::int64_t columns = kSlabElements / depth / tiles.panel_width * tiles.panel_width;
  return {.tiles = tiles,
          .slab_depth = depth,
          .slab_columns = columns,
          .packed_rows = job.a.k_major ? kAmxBlock : 2 * kAmxBlock,  // whole cache lines
          .max_task_rows = slabs == 1 ? 2048 : kKeptSums / columns,
          .strip_columns = 128,
          .least_threaded_work = 1 << 21};
}

class BlockedProduct::Task {
 public:
  // A shallow job among deeper ones has other kernels than the blocking's, which need less memory.
  Task(const BlockedProduct& shared, const MatmulJob& job, Range rows, Range columns, int worker)
      : shared_(shared),
        blocking_(shared.blocking_),
        job_(job),
        tiles_(choose_kernels(shared.ctx_, job)),
        rows_(rows),
        columns_(columns),
        worker_(worker) {}

  void run() const {
    const TileRegisters registers(tiles_);
    // k = 0 still takes one slab, of no depth, to write the result.
    for (std::int64_t k = 0; k == 0 || k < job_.k; k += blocking_.slab_depth) {
      const Range depth = piece(k, blocking_.slab_depth, job_.k);
      tiles_.pack_right(tiles_, source_of(job_.b, columns_, depth), scratch(shared_.right_));
      if (scales_sums_by_run(job_)) pack_column_scales(depth);
      for (std::int64_t row = rows_.begin; row < rows_.end(); row += blocking_.packed_rows) {
        const Range packed = piece(row, blocking_.packed_rows, rows_.end());
        tiles_.pack_left(tiles_, source_of(job_.a, packed, depth), scratch(shared_.left_));
        multiply_packed({packed, columns_, depth});
      }
    }
  }

 private:
  struct Block {
    Range rows;
    Range columns;
    Range depth;
  };

  // Valid until the next call. A slab starts at a whole group of runs.
  TileSource source_of(const MatmulOperand& operand, Range outer, Range depth) const {
    TileSource source = block_of(operand, outer, depth);
    if (!job_.is_mxfp8() || depth.size == 0) return source;
    const Scales& scales = operand.scales;
    auto* lines = scratch<const std::uint8_t*>(shared_.exponent_lines_);
    for (std::int64_t i = 0; i < outer.size; ++i) {
      lines[i] = scales.exponents() + scales.offset_of(outer.begin + i, depth.begin);
    }
    source.exponents = {lines, scales.offset_of(0, kInterleavedRuns * ScaleFormat::kMxRun),
                        scales.offset_of(0, ScaleFormat::kMxRun)};
    return source;
  }

  // Strip by strip, so that the last slab's sums are written out while they are still in L1.
  // Between slabs, the strips' sums lie one after the other.
  void multiply_packed(const Block& packed) const {
    const std::int64_t left_stride = tiles_.left_stride(packed.depth.size);
    const std::int64_t panel_stride = tiles_.panel_stride(packed.depth.size);
    const std::int64_t across = ceil_div(packed.columns.size, blocking_.strip_columns);
    const std::int64_t strips = strips_in({packed.rows.size, packed.columns.size});
    const std::int64_t earlier_strips =
        strips_in({packed.rows.begin - rows_.begin, packed.columns.size});
    const Range next_rows = piece(packed.rows.end(), blocking_.packed_rows, rows_.end());
    for (std::int64_t index = 0; index < strips; ++index) {
      const std::int64_t row = index / across * tiles_.strip_rows();
      const std::int64_t column = index % across * blocking_.strip_columns;
      const Block strip{
          piece(packed.rows.begin + row, tiles_.strip_rows(), packed.rows.end()),
          piece(packed.columns.begin + column, blocking_.strip_columns, packed.columns.end()),
          packed.depth};
      float* sums = scratch(shared_.sums_);
      if (!one_slab()) sums += (earlier_strips + index) * strip_size();
      const bool finishes = strip.depth.end() >= job_.k;
      Upcoming upcoming;  // a thin strip ends too soon to hide any wait
      if (tiles_.is_amx() && std::min(strip.rows.size, strip.columns.size) >= kAmxBlock) {
        if (finishes) upcoming.add(result_of(strip));
        if (!one_slab() && (index + 1 < strips || next_rows.size > 0)) {
          upcoming.add(region_of(std::span(sums + strip_size(), strip_size())));
        }
        if (next_rows.size > 0) {
          upcoming.add(share_of(block_of(job_.a, next_rows, strip.depth), index, strips));
        }
      }
      const TileProduct product{
          .left = scratch(shared_.left_) + row * left_stride,
          .left_stride = left_stride,
          .right = scratch(shared_.right_) + column / tiles_.panel_width * panel_stride,
          .panel_stride = panel_stride,
          .rows = strip.rows.size,
          .columns = strip.columns.size,
          .words = tiles_.words(strip.depth.size),
          .sums = sums,
          .sums_stride = shared_.sums_stride_,
          .accumulate = strip.depth.begin > 0,
          .upcoming = upcoming.regions()};
      if (scales_sums_by_run(job_) && job_.k > 0) {
        multiply_by_block(product, strip, scratch(shared_.column_scales_) + column);
      } else {
        tiles_.multiply(product);
      }
      if (!finishes) continue;
      shared_.epilogue_(job_, {sums, shared_.sums_stride_, strip.rows.begin, strip.rows.size,
                               strip.columns.begin, strip.columns.size});
    }
  }

  Region result_of(const Block& strip) const {
    const std::int64_t element = size_of(job_.c.dtype);
    const std::int64_t offset = strip.rows.begin * job_.c.row_stride + strip.columns.begin;
    return {static_cast<const std::byte*>(job_.c.data) + offset * element, strip.rows.size,
            strip.columns.size * element, job_.c.row_stride * element};
  }

  // To [blocks of the slab, task columns], padded with zeros.
  void pack_column_scales(Range depth) const {
    float* to = scratch(shared_.column_scales_);
    for (std::int64_t k = depth.begin; k < depth.begin + depth.size; k += kRun) {
      for (std::int64_t i = 0; i < padded_columns(); ++i) {
        *to++ = i < columns_.size ? job_.b.scales.at(columns_.begin + i, k) : 0.0f;
      }
    }
  }

  // A strip's slab, one block of k at a time. The sums stay in L1 from one to the next.
  void multiply_by_block(TileProduct product, const Block& strip,
                         const float* column_scales) const {
    const Range depth = strip.depth;
    float row_scales[std::max(kTileRows, kAmxBlock)] = {};
    product.row_scales = row_scales;
    product.column_scales = column_scales;
    for (std::int64_t k = 0; k < depth.size; k += kRun) {
      for (std::int64_t i = 0; i < product.rows; ++i) {
        row_scales[i] = job_.a.scales.at(strip.rows.begin + i, depth.begin + k);
      }
      product.words = tiles_.words(piece(k, kRun, depth.size).size);
      tiles_.multiply(product);
      product.left += product.words;
      product.right += product.words * tiles_.panel_width;
      product.column_scales += padded_columns();
      product.accumulate = true;
      product.upcoming = {};
    }
  }

  bool one_slab() const { return job_.k <= blocking_.slab_depth; }
  std::int64_t padded_columns() const { return round_up(columns_.size, tiles_.panel_width); }
  std::int64_t strip_size() const { return tiles_.strip_rows() * shared_.sums_stride_; }
  std::int64_t strips_in(TaskShape part) const { return count_strips(part, tiles_, blocking_); }
  template <typename T = float>
  T* scratch(const Tensor& memory) const {
    return memory.data<T>() + worker_ * memory.stride(0);
  }

  const BlockedProduct& shared_;
  const Blocking& blocking_;
  const MatmulJob& job_;
  const TileKernels tiles_;
  const Range rows_;
  const Range columns_;
  const int worker_;
};

BlockedProduct::BlockedProduct(Context& ctx, const MatmulJob& largest, const Blocking& blocking,
                               TaskShape largest_task)
    : ctx_(ctx),
      blocking_(blocking),
      epilogue_(matmul_epilogue(ctx)),
      // An odd number of vectors keeps a tile's rows in different cache sets.
      sums_stride_(std::min(largest_task.columns, blocking.strip_columns) + blocking.tiles.lanes) {
  const auto per_worker = [&](std::int64_t elements, DType dtype = DType::f32) {
    return Tensor(ctx, dtype, {thread_count(ctx), elements});
  };
  const TileLayout& layout = blocking.tiles;
  const std::int64_t depth = blocking.slab_depth;
  const std::int64_t columns = largest_task.columns;
  const std::int64_t strips = largest.k <= depth ? 1 : count_strips(largest_task, layout, blocking);
  // A small product takes little, as an allocator that does not cache would dominate its time.
  // AMX's slabs follow k already.
  const bool shrinks = !layout.is_amx();
  const std::int64_t rows =
      shrinks ? std::min(blocking.packed_rows, largest_task.rows) : blocking.packed_rows;
  const std::int64_t packed_depth =
      shrinks ? std::min(depth, round_up(largest.k + 1, 2 * layout.lanes)) : depth;
  left_ = per_worker(layout.left_size(rows, packed_depth));
  right_ = per_worker(layout.right_size(columns, packed_depth));
  sums_ = per_worker(strips * layout.strip_rows() * sums_stride_);
  column_scales_ = per_worker(scales_sums_by_run(largest) ? depth / kRun * columns : 0);
  exponent_lines_ =
      per_worker(largest.is_mxfp8() ? std::max(columns, blocking.packed_rows) : 0, DType::i64);
}

void BlockedProduct::run(const MatmulJob& job, TaskShape shape, std::int64_t task,
                         int worker) const {
  const std::int64_t down = ceil_div(job.c.rows, shape.rows);
  const Range rows = piece(task % down * shape.rows, shape.rows, job.c.rows);
  const Range columns = piece(task / down * shape.columns, shape.columns, job.c.columns);
  Task(*this, job, rows, columns, worker).run();
}

}  // namespace amaxis::cpu
