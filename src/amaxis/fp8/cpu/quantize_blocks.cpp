// Each task casts one tile both ways while it is in cache. Scales per row need a pass before that.

#include "amaxis/core/internal/context_impl.h"
#include "amaxis/core/tensor.h"
#include "amaxis/fp8/cpu/block_tiles.h"
#include "amaxis/fp8/cpu/cast_tiles.h"
#include "amaxis/fp8/cpu/tiling.h"
#include "amaxis/fp8/internal/block_cast.h"

namespace amaxis::cpu {
namespace {

static_assert(kSummedRows == kScaleBlock);

using Amaxes = PerLine<std::uint32_t>;

class BlockCast {
 public:
  BlockCast(Context& ctx, const QuantizeJob& job)
      : job_(job),
        kernels_(block_kernels(ctx, job.x.dtype, job.format)),
        plain_(cast_kernels(ctx)),
        tiles_(job.x, kScaleBlock, kScaleBlock) {}

  // Returns the amax of all of x.
  std::uint32_t run(Context& ctx) {
    if (job_.scales.per == ScalePer::row) find_whole_line_amaxes(ctx);
    note_kernel(ctx, "quantize_blocks");
    return parallel_max(ctx, tiles_.count(), [&](std::int64_t task) { return cast(tiles_[task]); });
  }

 private:
  std::uint32_t* whole_rows() const { return whole_lines_.data<std::uint32_t>(); }
  std::uint32_t* whole_columns() const { return whole_rows() + job_.x.rows; }

  void find_whole_line_amaxes(Context& ctx) {
    whole_lines_ = Tensor::zeros(ctx, DType::i32, {job_.x.rows + job_.x.columns});
    note_kernel(ctx, "line_amaxes");
    parallel_for(ctx, tiles_.count(), [&](std::int64_t task, int /*worker*/) {
      const Tile tile = tiles_[task];
      Amaxes amaxes;
      kernels_.line_amaxes(part_of(job_.x, tile), amaxes);
      for (std::int64_t i = 0; i < kScaleBlock; ++i) {
        if (i < tile.rows) raise_to(whole_rows()[tile.row + i], amaxes.rows[i]);
        if (i < tile.columns) raise_to(whole_columns()[tile.column + i], amaxes.columns[i]);
      }
    });
  }

  // Those that the scales of the tile's lines come from.
  Amaxes amaxes_for(const Tile& tile) const {
    Amaxes amaxes{};
    if (job_.scales.per == ScalePer::row) {
      std::copy_n(whole_rows() + tile.row, tile.rows, amaxes.rows);
      std::copy_n(whole_columns() + tile.column, tile.columns, amaxes.columns);
      return amaxes;
    }
    kernels_.line_amaxes(part_of(job_.x, tile), amaxes);
    if (job_.scales.per == ScalePer::tile) {
      const std::uint32_t shared = std::ranges::max(amaxes.rows);
      std::ranges::fill(amaxes.rows, shared);
      std::ranges::fill(amaxes.columns, shared);
    }
    return amaxes;
  }

  PerLine<float> publish_scales(const Tile& tile, const Amaxes& amaxes) const {
    PerLine<float> scales;
    for (std::int64_t i = 0; i < kScaleBlock; ++i) {
      scales.rows[i] = current_scale(amaxes.rows[i], job_.rule);
      scales.columns[i] = current_scale(amaxes.columns[i], job_.rule);
      if (i < tile.rows) {
        publish_scale(job_.scales, tile.row + i, tile.column / kScaleBlock, scales.rows[i]);
      }
      if (i < tile.columns) {
        publish_scale(job_.transposed_scales, tile.column + i, tile.row / kScaleBlock,
                      scales.columns[i]);
      }
    }
    return scales;
  }

  // Returns an amax that covers the tile.
  std::uint32_t cast(const Tile& tile) const {
    const Amaxes amaxes = amaxes_for(tile);
    const std::uint32_t amax = std::ranges::max(amaxes.rows);
    const bool transposes = job_.transposed.data != nullptr;
    std::uint8_t staged[kScaleBlock * kScaleBlock];
    const Matrix by_row = job_.codes.data != nullptr ? part_of(job_.codes, tile) : Matrix{};
    const Matrix by_column{transposes ? staged : nullptr, job_.format, tile.rows, tile.columns,
                           kScaleBlock};
    // A finite value over the scale of an amax that covers it is finite.
    kernels_.encode(part_of(job_.x, tile), publish_scales(tile, amaxes), amax < kInfinityBits,
                    by_row, by_column);
    if (transposes) plain_.transpose(by_column, part_of(job_.transposed, tile.transposed()));
    if (job_.column_sums.data != nullptr) {
      plain_.sum_columns(part_of(job_.x, tile), sums_of(job_, tile));
    }
    return amax;
  }

  const QuantizeJob& job_;
  const BlockKernels kernels_;
  const CastKernels plain_;
  const Tiling tiles_;
  Tensor whole_lines_;  // the amaxes of x's rows, then those of its columns
};

}  // namespace

void quantize_blocks(Context& ctx, const QuantizeJob& job) {
  if (job.x.elements() > 0) return job.observe(BlockCast(ctx, job).run(ctx));
  for (std::int64_t line = 0; line < job.x.rows + job.x.columns; ++line) {
    publish_empty_line(job, line);
  }
  job.observe(0);
}

}  // namespace amaxis::cpu
