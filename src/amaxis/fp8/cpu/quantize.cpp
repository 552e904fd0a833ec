#include "amaxis/core/internal/context_impl.h"
#include "amaxis/fp8/cpu/cast_tiles.h"
#include "amaxis/fp8/cpu/tiling.h"

namespace amaxis::cpu {
namespace {

// Tiles of the transposing cast, whose codes stay in L1 until they are written both ways.
constexpr std::int64_t kTransposeRows = 64;
constexpr std::int64_t kTransposeColumns = 256;

float scale_from_amax(Context& ctx, const QuantizeJob& job) {
  if (job.x.elements() == 0) return 1.0f;
  note_kernel(ctx, "amax");
  const CastKernels kernels = cast_kernels(ctx);
  const Tiling tiles = Tiling::streaming(job.x);
  // Backwards: the end of x was written last, and its start is then in cache for the cast.
  const std::uint32_t amax = parallel_max(ctx, tiles.count(), [&](std::int64_t task) {
    return kernels.amax_bits(part_of(job.x, tiles[tiles.count() - 1 - task]));
  });
  return current_scale(amax, job.rule);
}

std::uint32_t encode_rows(Context& ctx, const QuantizeJob& job, float scale) {
  note_kernel(ctx, "quantize");
  const CastKernels kernels = cast_kernels(ctx);
  const Tiling tiles = Tiling::streaming(job.x);
  return parallel_max(ctx, tiles.count(), [&](std::int64_t task) {
    return kernels.encode(part_of(job.x, tiles[task]), scale, part_of(job.codes, tiles[task]));
  });
}

std::uint32_t encode_and_transpose(Context& ctx, const QuantizeJob& job, float scale) {
  note_kernel(ctx, "quantize_transpose");
  const CastKernels kernels = cast_kernels(ctx);
  const Tiling tiles(job.x, kTransposeRows, kTransposeColumns);
  return parallel_max(ctx, tiles.count(), [&](std::int64_t task) {
    const Tile tile = tiles[task];
    std::uint8_t staged[kTransposeRows * kTransposeColumns];
    const Matrix codes = job.codes.data != nullptr
                             ? part_of(job.codes, tile)
                             : Matrix{staged, job.format, tile.rows, tile.columns, tile.columns};
    const std::uint32_t amax = kernels.encode(part_of(job.x, tile), scale, codes);
    kernels.transpose(codes, part_of(job.transposed, tile.transposed()));
    return amax;
  });
}

}  // namespace

void quantize(Context& ctx, const QuantizeJob& job) {
  const DefaultFloatEnvironment environment;
  const bool primed = job.primed != nullptr && *job.primed != 0;
  const float scale = primed ? *job.stored_scale : scale_from_amax(ctx, job);
  *job.scales.data = scale;
  const auto encode = job.transposed.data != nullptr ? encode_and_transpose : encode_rows;
  job.observe(job.x.elements() > 0 ? encode(ctx, job, scale) : 0);
}

void dequantize(Context& ctx, const DequantizeJob& job) {
  note_kernel(ctx, "dequantize");
  const CastKernels kernels = cast_kernels(ctx);
  const Tiling tiles = Tiling::streaming(job.codes);
  const bool by_line = job.scales.per != ScalePer::tensor;
  parallel_for(ctx, tiles.count(), [&](std::int64_t task, int /*worker*/) {
    const auto decode = [&](const Tile& part) {
      const float scale = job.scales.at(part.row, part.column / kScaleBlock);
      kernels.decode(part_of(job.codes, part), scale, part_of(job.out, part));
    };
    const Tile tile = tiles[task];
    if (!by_line) return decode(tile);
    const Tiling runs(part_of(job.codes, tile), 1, kScaleBlock);
    for (std::int64_t index = 0; index < runs.count(); ++index) {
      const Tile run = runs[index];
      decode({tile.row + run.row, tile.column + run.column, run.rows, run.columns});
    }
  });
}

}  // namespace amaxis::cpu
