#include <algorithm>
#include <atomic>

#include "amaxis/core/cpu/parallel.h"
#include "amaxis/core/internal/context_impl.h"
#include "amaxis/fp8/cpu/cast_tiles.h"

namespace amaxis::cpu {
namespace {

// Tiles of the transposing cast, whose codes stay in L1 until they are written both ways.
constexpr std::int64_t kTransposeRows = 64;
constexpr std::int64_t kTransposeColumns = 256;

struct Tile {
  std::int64_t row;
  std::int64_t column;
  std::int64_t rows;
  std::int64_t columns;

  Tile transposed() const { return {column, row, columns, rows}; }
};

Matrix part_of(const Matrix& matrix, const Tile& tile) {
  const std::int64_t offset = tile.row * matrix.row_stride + tile.column;
  return {static_cast<std::byte*>(matrix.data) + offset * size_of(matrix.dtype), matrix.dtype,
          tile.rows, tile.columns, matrix.row_stride};
}

// Cuts a matrix that is not empty into one tile per task.
class Tiling {
 public:
  Tiling(const Matrix& matrix, std::int64_t tile_rows, std::int64_t tile_columns)
      : matrix_(matrix), tile_rows_(tile_rows), tile_columns_(tile_columns) {}

  static Tiling streaming(const Matrix& matrix) {
    constexpr std::int64_t kElements = 4 * kTaskElements;
    return {matrix, ceil_div(kElements, matrix.columns), std::min(matrix.columns, kElements)};
  }

  std::int64_t count() const { return ceil_div(matrix_.rows, tile_rows_) * across(); }

  Tile operator[](std::int64_t index) const {
    const std::int64_t row = index / across() * tile_rows_;
    const std::int64_t column = index % across() * tile_columns_;
    return {row, column, std::min(tile_rows_, matrix_.rows - row),
            std::min(tile_columns_, matrix_.columns - column)};
  }

 private:
  std::int64_t across() const { return ceil_div(matrix_.columns, tile_columns_); }

  Matrix matrix_;
  std::int64_t tile_rows_;
  std::int64_t tile_columns_;
};

// The largest of `tile_amax(task)` over all tasks.
template <typename TileAmax>
std::uint32_t parallel_max(const Context& ctx, std::int64_t tasks, const TileAmax& tile_amax) {
  std::atomic<std::uint32_t> largest = 0;
  parallel_for(ctx, tasks, [&](std::int64_t task, int /*worker*/) {
    const std::uint32_t bits = tile_amax(task);
    std::uint32_t seen = largest;
    while (bits > seen && !largest.compare_exchange_weak(seen, bits)) {
    }
  });
  return largest;
}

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
  *job.used_scale = scale;

  Observation observed{};
  if (job.x.elements() > 0) {
    const auto encode = job.transposed.data != nullptr ? encode_and_transpose : encode_rows;
    observed = observation_of(encode(ctx, job, scale));
  }
  if (job.observation != nullptr) {
    *job.observation = job.replace_observation ? observed : merged(*job.observation, observed);
  }
  if (job.carried != nullptr) *job.carried_into = merged(*job.carried_into, *job.carried);
}

void dequantize(Context& ctx, const DequantizeJob& job) {
  note_kernel(ctx, "dequantize");
  const CastKernels kernels = cast_kernels(ctx);
  const Tiling tiles = Tiling::streaming(job.codes);
  const float scale = *job.scale;
  parallel_for(ctx, tiles.count(), [&](std::int64_t task, int /*worker*/) {
    kernels.decode(part_of(job.codes, tiles[task]), scale, part_of(job.out, tiles[task]));
  });
}

}  // namespace amaxis::cpu
