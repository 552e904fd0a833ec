// Copies of a tensor's boxes to shared memory by the tensor memory accelerator of 9.0.
#pragma once

#include <cuda.h>

#include "amaxis/core/cuda/hw/barrier.h"

namespace amaxis::cuda::hw {

// One thread starts copying the box at `corner`, innermost axis first, of a tensor with 4 axes.
// What lies outside the tensor becomes zero. All of the box's bytes count towards `barrier`.
// `map` is in a __grid_constant__ parameter, and `shared` is aligned to 1024 bytes.
__device__ __forceinline__ void load_box(void* shared, const CUtensorMap& map, int4 corner,
                                         Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];"
      :
      : "r"(shared_address(shared)), "l"(&map), "r"(shared_address(&barrier)), "r"(corner.x),
        "r"(corner.y), "r"(corner.z), "r"(corner.w)
      : "memory");
}

}  // namespace amaxis::cuda::hw
