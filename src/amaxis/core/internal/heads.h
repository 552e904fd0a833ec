#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "amaxis/core/internal/destination.h"

namespace amaxis {

/// One row of a tensor of heads.
struct Place {
  std::int64_t outer;  // the batch entry or page; ignored by a packed tensor
  std::int64_t token;
  int head;
};

/// A validated float tensor [outer, tokens, heads, width] as kernels see it: contiguous rows, and
/// any strides between them.
struct Heads {
  void* data = nullptr;  // null if the tensor is absent or has no elements
  std::int64_t outer_stride = 0;
  std::int64_t token_stride = 0;
  std::int64_t head_stride = 0;
  int width = 0;
  DType dtype = DType::f32;
  bool accumulate = false;  // a result is added to what is there

  AMAXIS_PORTABLE explicit operator bool() const { return data != nullptr; }

  AMAXIS_PORTABLE std::int64_t offset(Place place) const {
    return place.outer * outer_stride + place.token * token_stride + place.head * head_stride;
  }
  template <typename T>
  AMAXIS_PORTABLE T* at(Place place) const {
    return static_cast<T*>(data) + offset(place);
  }
  AMAXIS_PORTABLE void* address(Place place) const {
    return static_cast<std::byte*>(data) + offset(place) * (dtype == DType::f32 ? 4 : 2);
  }

  /// As a matrix of one row.
  AMAXIS_PORTABLE Matrix row(Place place) const { return {address(place), dtype, 1, width, 0}; }
  AMAXIS_PORTABLE Destination destination(Place place) const { return {row(place), accumulate}; }
};

/// Whether every row of these tensors is made of whole, aligned groups of 8 elements. An absent
/// tensor has no rows.
inline bool have_whole_groups(std::initializer_list<Heads> tensors) {
  return std::ranges::all_of(tensors, [](const Heads& heads) {
    const std::int64_t strides = heads.outer_stride | heads.token_stride | heads.head_stride;
    return !heads || ((strides | heads.width) % 8 == 0 &&
                      reinterpret_cast<std::uintptr_t>(heads.data) % 16 == 0);
  });
}

}  // namespace amaxis
