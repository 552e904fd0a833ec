// One read of x gives the codes, their transposed copy and the amax. A scale that depends on x
// itself needs a pass before that, which returns at once when the role is primed.
#include "amaxis/fp8/cuda/cast_tally.h"
#include "amaxis/fp8/cuda/encoder.h"
#include "amaxis/fp8/cuda/transposed_tile.h"

namespace amaxis::cuda {
namespace {

template <class T>
using TilingOf = Tiling<kVectorWidth<T>>;

__device__ bool is_primed(const std::int32_t* primed) {
  return primed != nullptr && *primed != 0;
}

template <class T>
__global__ void __launch_bounds__(kTileThreads, kTilesPerMultiprocessor)
    amax_kernel(Plane x, TilingOf<T> tiling, const std::int32_t* primed, Tally* tally) {
  if (is_primed(primed)) return;
  float amax = 0.0f;
  // Backwards: x's producer left its end in the L2 cache, and the cast will start at its beginning.
  for (std::int64_t index = tiling.count - 1 - blockIdx.x; index >= 0; index -= gridDim.x) {
    const Corner patch = tiling.own_patch(tiling.tile(index));
    const std::int64_t byte = patch.column * std::int64_t{sizeof(T)};
    if (x.remaining(patch.row, byte) <= 0) continue;
    const Patch<4> raw = load_patch<4>(x, patch.row, byte);
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) {
      amax = hw::max_keeping_nan(amax, Values<T>(raw.rows[i]).amax());
    }
  }
  merge_block_amax(amax, &tally->first_pass_amax);
}

template <class T, DType Format>
__global__ void __launch_bounds__(kTileThreads, kTilesPerMultiprocessor)
    quantize_kernel(QuantizeJob job, Planes planes, TilingOf<T> tiling, Tally* tally) {
  constexpr int kCodeWords = kVectorWidth<T> / 4;
  __shared__ TransposedTile<kCodeWords> transposer;
  const Divisor divisor(is_primed(job.primed) ? *job.stored_scale
                                              : current_scale(tally->first_pass_amax, job.rule));
  float amax = 0.0f;
  for (std::int64_t index = blockIdx.x; index < tiling.count; index += gridDim.x) {
    const Corner tile = tiling.tile(index);
    const Corner patch = tiling.own_patch(tile);
    const std::int64_t byte = patch.column * std::int64_t{sizeof(T)};
    Patch<kCodeWords> codes = {};
    if (planes.x.remaining(patch.row, byte) > 0) {
      const Patch<4> raw = load_patch<4>(planes.x, patch.row, byte);
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i) {
        codes.rows[i] = encode_vector<T, Format>(raw.rows[i], divisor, amax);
      }
      store_patch(planes.codes, patch.row, patch.column, codes);
    }
    if (planes.transposed.rows > 0) transposer.store(planes.transposed, tile, codes);
  }
  if (finish_cast(job, amax, tally)) *job.scales.data = divisor.scale();
}

template <class T>
TilingOf<T> tiling_of(const Plane& x) {
  return {x.rows, x.row_bytes / std::int64_t{sizeof(T)}};
}

// Where only the order of the elements matters, contiguous matrices are cut into rows one tile
// wide. Then each tile is one run of memory, and odd or narrow shapes cost nothing.
template <class T>
Planes planes_of(const Matrix& x, const Matrix& codes, const Matrix& transposed) {
  if (transposed.data == nullptr && x.is_contiguous() && codes.is_contiguous()) {
    constexpr int kColumns = TilingOf<T>::kColumns;
    return {.x = refolded_plane_of(x, kColumns), .codes = refolded_plane_of(codes, kColumns)};
  }
  return {plane_of(x), plane_of(codes), plane_of(transposed)};
}

template <class T>
void quantize_as(Context& ctx, const QuantizeJob& job) {
  Tally* tally = tally_of(ctx);
  if (job.x.elements() > 0) {
    const Plane x = planes_of<T>(job.x, {}, {}).x;
    const TilingOf<T> tiling = tiling_of<T>(x);
    launch(ctx, "fp8_amax", amax_kernel<T>, tiling.launch_shape(ctx), x, tiling, job.primed, tally);
  }
  const Planes planes = planes_of<T>(job.x, job.codes, job.transposed);
  const TilingOf<T> tiling = tiling_of<T>(planes.x);
  const auto kernel =
      job.format == DType::e4m3 ? quantize_kernel<T, DType::e4m3> : quantize_kernel<T, DType::e5m2>;
  launch(ctx, "fp8_quantize", kernel, tiling.launch_shape(ctx), job, planes, tiling, tally);
}

}  // namespace

void quantize(Context& ctx, const QuantizeJob& job) {
  with_float_type(job.x.dtype, [&]<class T>(T) { quantize_as<T>(ctx, job); });
}

}  // namespace amaxis::cuda
