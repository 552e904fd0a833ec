// Groups of consecutive elements of a matrix, as float registers. A kernel is compiled once for
// each type of its main inputs, so that their loads can be in flight together. Its weights and
// results may have any float type, at the cost of a uniform branch.
#pragma once

#include <initializer_list>

#include "amaxis/core/cuda/elementwise.h"
#include "amaxis/core/internal/destination.h"

namespace amaxis::cuda {

template <int Width>
struct Group {
  float values[Width];

  __device__ float& operator[](int index) { return values[index]; }
  __device__ float operator[](int index) const { return values[index]; }
};

// The group whose element i is make(i).
template <int Width, class Make>
__device__ __forceinline__ Group<Width> make_group(Make make) {
  Group<Width> group;
#pragma unroll
  for (int i = 0; i < Width; ++i) {
    group[i] = make(i);
  }
  return group;
}

// Calls visit(i) for i below Count, unrolled so that what i indexes stays in registers.
template <int Count, class Visit>
__device__ __forceinline__ void unrolled(Visit visit) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    visit(i);
  }
}

template <int Width>
__device__ __forceinline__ Group<Width> load_group(const Matrix& from, std::int64_t row,
                                                   std::int64_t column) {
  Group<Width> group;
  if (from.dtype == DType::f32) {
    load_floats(from.row<const float>(row) + column, group.values);
  } else if (from.dtype == DType::bf16) {
    load_floats(from.row<const __nv_bfloat16>(row) + column, group.values);
  } else {
    load_floats(from.row<const __half>(row) + column, group.values);
  }
  return group;
}

// Stores, or adds to what is there.
template <int Width>
__device__ __forceinline__ void emit(Group<Width> group, const Destination& to, std::int64_t row,
                                     std::int64_t column) {
  const Matrix& matrix = to.matrix;
  if (matrix.dtype == DType::f32) {
    write_group(matrix.row<float>(row) + column, group.values, to.accumulate);
  } else if (matrix.dtype == DType::bf16) {
    write_group(matrix.row<__nv_bfloat16>(row) + column, group.values, to.accumulate);
  } else {
    write_group(matrix.row<__half>(row) + column, group.values, to.accumulate);
  }
}

// One group of a main input, read in 16-byte vectors. Nothing waits for it until it is widened.
template <class T>
struct VectorPacket {
  static constexpr int kWidth = kGroupWidth;
  static constexpr int kVectors = kWidth / kVectorWidth<T>;

  __device__ __forceinline__ static VectorPacket fetch(const Matrix& from, std::int64_t row,
                                                       std::int64_t column) {
    const T* source = from.row<const T>(row) + column;
    VectorPacket packet;
    unrolled<kVectors>(
        [&](int i) { packet.vectors[i] = hw::load<uint4>(source + i * kVectorWidth<T>); });
    return packet;
  }

  __device__ __forceinline__ Group<kWidth> widen() const {
    Group<kWidth> group;
    unrolled<kVectors>(
        [&](int i) { unpack_vector<T>(vectors[i], group.values + i * kVectorWidth<T>); });
    return group;
  }

  uint4 vectors[kVectors];
};

// The general path: one element of any float type, at any alignment.
struct SinglePacket {
  static constexpr int kWidth = 1;

  __device__ __forceinline__ static SinglePacket fetch(const Matrix& from, std::int64_t row,
                                                       std::int64_t column) {
    return {load_group<1>(from, row, column)};
  }

  __device__ __forceinline__ Group<1> widen() const { return group; }

  Group<1> group;
};

// Calls function(Packet{}) with the packet type for `input`: vectors if it and the `others` that
// are present all allow them.
template <class Function>
void with_packet(const Matrix& input, std::initializer_list<Matrix> others, Function function) {
  const auto allows = [](const Matrix& matrix) { return !matrix.data || has_whole_groups(matrix); };
  if (!allows(input) || !std::all_of(others.begin(), others.end(), allows)) {
    return function(SinglePacket{});
  }
  with_float_type(input.dtype, [&]<class T>(T) { function(VectorPacket<T>{}); });
}

}  // namespace amaxis::cuda
