// Tensor-core products of one warp, on 8 × 8 matrices of 16-bit elements. Lane `l` holds elements
// 2 (l % 4) and 2 (l % 4) + 1 of a matrix's row l / 4. Every lane must call.
#pragma once

#include <cstdint>
#include <type_traits>

#include "amaxis/core/cuda/hw/builtins.h"

namespace amaxis::cuda::hw {

// Loads four matrices from shared memory. Lane `l` passes row l % 8 of matrix l / 8, 16 bytes.
__device__ __forceinline__ void load_matrices(uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row))));
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row))));
}

// c[16, 8] += a[16, 16] b[8, 16]ᵀ. The matrices of `a` are top left, bottom left, top right and
// bottom right; those of `b` are left and right; `upper` and `lower` are the halves of c.
template <class T>
__device__ __forceinline__ void mma(float (&upper)[2], float (&lower)[2], const uint32_t (&a)[4],
                                    uint32_t b_left, uint32_t b_right) {
  if constexpr (std::is_same_v<T, __half>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right));
  } else {
    static_assert(std::is_same_v<T, __nv_bfloat16>);
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right));
  }
}

}  // namespace amaxis::cuda::hw
