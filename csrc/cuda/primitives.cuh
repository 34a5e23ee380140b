// Everything that the kernels ask of the hardware, and all the PTX.
//
// tests/emulator holds a host version of this one header, which runs the rest of cuda/ unchanged.
// Include it with angle brackets, so that the include path decides.
#pragma once

#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "../chain.h"

namespace mcdrop::cuda {

// Volatile, so that what follows from it is worked out where it is used. Otherwise the compiler
// keeps every phase's offsets in registers all through the products, and spills.
MCDROP_DEVICE int thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}
MCDROP_DEVICE int block_index() { return blockIdx.x; }
MCDROP_DEVICE int block_count() { return gridDim.x; }

MCDROP_DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

MCDROP_DEVICE void sync_warp() { __syncwarp(); }
MCDROP_DEVICE void sync_block() { __syncthreads(); }
// Needs a cooperative launch.
MCDROP_DEVICE void sync_grid() { cooperative_groups::this_grid().sync(); }

// Every lane of the warp takes part in this, and in the matrix operations below.
MCDROP_DEVICE uint32_t shuffle(uint32_t value, int lane) { return __shfl_sync(~0u, value, lane); }

MCDROP_DEVICE float inverse_root(float value) { return rsqrtf(value); }
MCDROP_DEVICE int count_bits(uint32_t bits) { return __popc(bits); }
MCDROP_DEVICE uint32_t bits_of(float value) { return __float_as_uint(value); }
MCDROP_DEVICE float float_of(uint32_t bits) { return __uint_as_float(bits); }

// Plain accesses, named so that the emulator can check and count them.
template <class T>
MCDROP_DEVICE T load(const T* from) {
  return *from;
}
template <class T>
MCDROP_DEVICE void store(T* to, const T& value) {
  *to = value;
}

// Two floats, rounded to nearest, the first in the low half.
MCDROP_DEVICE uint32_t pack(float low, float high, Bfloat16) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  return pair.x | uint32_t(pair.y) << 16;
}
MCDROP_DEVICE uint32_t pack(float low, float high, Float16) {
  const __half2_raw pair = __floats2half2_rn(low, high);
  return pair.x | uint32_t(pair.y) << 16;
}
MCDROP_DEVICE float widen(Float16 value) { return __half2float(__ushort_as_half(value.bits)); }

MCDROP_DEVICE uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 bytes from global to shared memory. If not `valid`, it reads nothing and writes
// zeros. It goes through L2 alone, so it sees what other blocks wrote before a grid barrier.
MCDROP_DEVICE void copy_async(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(from), "r"(valid ? 16 : 0)
               : "memory");
}

MCDROP_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `Pending` of this thread's latest groups are still under way.
template <int Pending>
MCDROP_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Four matrices of 8 rows by 16 bytes. Lane l names row l % 8 of matrix l / 8, and gets from each
// matrix word l % 4 of row l / 4.
MCDROP_DEVICE void load_matrices(uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, with each matrix of 16-bit elements transposed.
MCDROP_DEVICE void load_matrices_transposed(uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

// sums[16 x 8] += a[16 x 32 bytes] b[8 x 32 bytes]^T. Floats are read as TF32.
#define MCDROP_MMA(Element, form)                                                          \
  MCDROP_DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], \
                         Element) {                                                        \
    asm volatile("mma.sync.aligned." form                                                  \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"        \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])              \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));      \
  }
MCDROP_MMA(float, "m16n8k8.row.col.f32.tf32.tf32.f32")
MCDROP_MMA(Bfloat16, "m16n8k16.row.col.f32.bf16.bf16.f32")
MCDROP_MMA(Float16, "m16n8k16.row.col.f32.f16.f16.f32")
#undef MCDROP_MMA

}  // namespace mcdrop::cuda
