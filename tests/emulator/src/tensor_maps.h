#pragma once

#include <cuda.h>
#include <vector_types.h>

#include <cstdint>

namespace amaxis::emulator {

// What a CUtensorMap holds here: 4 axes of 16-bit elements, and box rows of 128 swizzled bytes.
struct TensorMap {
  const char* data;
  int64_t extents[4];
  int64_t strides[4];  // in bytes
  int box[4];

  int box_bytes() const { return 2 * box[0] * box[1] * box[2] * box[3]; }
  void copy_box(void* shared, int4 corner) const;
};

const TensorMap& contents_of(const CUtensorMap& map);

}  // namespace amaxis::emulator
