// Products in FP32 for any type, head size and alignment. A block owns 16 rows or keys, and meets
// the other side 32 at a time. A warp takes 4 of the owned; a lane takes one of the others in
// products over the head, and some columns in products over the others. All threads must call.
#pragma once

#include "amaxis/attention/internal/job.h"
#include "amaxis/core/cuda/reduce.h"
#include "amaxis/core/cuda/rows.h"

namespace amaxis::cuda::general {

inline constexpr int kWarpOwns = 4;
inline constexpr int kOwned = 16;
inline constexpr int kOthers = kWarpSize;
inline constexpr int kThreads = kOwned / kWarpOwns * kWarpSize;
// Columns of a result that one block sums. Wider heads take several blocks, along the grid's y.
inline constexpr int kSlice = 256;

using PerOwned = Group<kWarpOwns>;

__device__ __forceinline__ int owned_index(int i) {
  return warp_index() * kWarpOwns + i;
}

// A lane's columns of its warp's results.
struct Sums {
  float values[kWarpOwns][kSlice / kWarpSize] = {};

  // A factor of 0 gives zeros, not NaN.
  __device__ __forceinline__ void emit_row(int i, const Destination& to, float factor) const {
    unrolled<kSlice / kWarpSize>([&](int slot) {
      const int column = blockIdx.y * kSlice + slot * kWarpSize + lane_index();
      const float value = factor == 0.0f ? 0.0f : values[i][slot] * factor;
      if (column < to.matrix.columns) emit(Group<1>{{value}}, to, 0, column);
    });
  }
};

// Lives in shared memory.
class Tile {
 public:
  template <class PlaceOf>
  __device__ void set_owned(flash::Span span, PlaceOf place_of) {
    owned_.set(span, place_of);
  }
  template <class PlaceOf>
  __device__ void set_others(flash::Span span, PlaceOf place_of) {
    others_.set(span, place_of);
  }

  // dots[i] += owned i · this lane's other
  __device__ void add_dots(const Heads& owned, const Heads& others, PerOwned& dots) {
    for (int first = 0; first < owned.width; first += kChunk) {
      __syncthreads();
      owned_.stage(owned, first);
      others_.stage(others, first);
      __syncthreads();
      for (int column = 0; column < min(kChunk, owned.width - first); ++column) {
        const float other = others_.chunk[lane_index()][column];
        unrolled<kWarpOwns>(
            [&](int i) { dots[i] += owned_.chunk[owned_index(i)][column] * other; });
      }
    }
  }

  // sums[i] += Σ over lanes of weights[i] * that lane's other
  __device__ __forceinline__ void add_weighted(const PerOwned& weights, const Heads& others,
                                               Sums& sums) {
    __syncthreads();
    unrolled<kWarpOwns>([&](int i) { weights_[owned_index(i)][lane_index()] = weights[i]; });
    unrolled<kSlice / kChunk>([&](int chunk) {
      const int first = blockIdx.y * kSlice + chunk * kChunk;
      if (first >= others.width) return;
      others_.stage(others, first);
      __syncthreads();
      for (int other = 0; other < others_.count; ++other) {
        unrolled<2 * kWarpOwns>([&](int i) {
          sums.values[i / 2][2 * chunk + i % 2] +=
              weights_[owned_index(i / 2)][other] *
              others_.chunk[other][i % 2 * kWarpSize + lane_index()];
        });
      }
      __syncthreads();
    });
  }

 private:
  static constexpr int kChunk = 2 * kWarpSize;

  template <int Lines>
  struct Staging {
    Place places[Lines];
    int count;
    float chunk[Lines][kChunk + 1];  // an odd stride, for reading down a column

    template <class PlaceOf>
    __device__ void set(flash::Span span, PlaceOf place_of) {
      __syncthreads();
      const int line = static_cast<int>(threadIdx.x);
      if (line < span.size()) places[line] = place_of(span.begin + line);
      if (line == 0) count = span.size();
    }

    __device__ AMAXIS_NOINLINE void stage(Heads from, int first_column) {
      const int column = threadIdx.x % kChunk;
      for (int line = threadIdx.x / kChunk; line < Lines; line += kThreads / kChunk) {
        const bool present = line < count && first_column + column < from.width;
        chunk[line][column] =
            present ? load_group<1>(from.row(places[line]), 0, first_column + column)[0] : 0.0f;
      }
    }
  };

  Staging<kOwned> owned_;
  Staging<kOthers> others_;
  float weights_[kOwned][kOthers];
};

}  // namespace amaxis::cuda::general
