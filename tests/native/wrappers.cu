// Each PTX wrapper in a kernel of its own, once as ours and once (with -DCUTE) as NVIDIA's. Equal
// machine code shows that the operands are in the right places.
#ifdef CUTE
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>
#define EITHER(ours, theirs) theirs
#else
#define EITHER(ours, theirs) ours
#endif

#include <primitives.cuh>

using namespace mcdrop;
using namespace mcdrop::cuda;

struct Operands {
  float d[4];
  uint32_t a[4], b[2];
};

#define MMA_KERNEL(name, Element, Instruction)                                                \
  __global__ void name(Operands* all) {                                                       \
    auto [d, a, b] = all[threadIdx.x];                                                        \
    EITHER(mma(d, a, b, Element{}),                                                           \
           cute::Instruction::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3], b[0], b[1], \
                                  d[0], d[1], d[2], d[3]));                                   \
    for (int i = 0; i < 4; ++i) all[threadIdx.x].d[i] = d[i];                                 \
  }
MMA_KERNEL(mma_tf32, float, SM80_16x8x8_F32TF32TF32F32_TN)
MMA_KERNEL(mma_bf16, Bfloat16, SM80_16x8x16_F32BF16BF16F32_TN)
MMA_KERNEL(mma_f16, Float16, SM80_16x8x16_F32F16F16F32_TN)

#define LOAD_KERNEL(name, ours, Instruction)                                                     \
  __global__ void name(uint4* to) {                                                              \
    uint32_t r[4];                                                                               \
    char* row = shared_memory() + 16 * threadIdx.x;                                              \
    EITHER(ours(r, row), cute::Instruction::copy(*reinterpret_cast<cute::uint128_t*>(row), r[0], \
                                                 r[1], r[2], r[3]));                             \
    to[threadIdx.x] = {r[0], r[1], r[2], r[3]};                                                  \
  }
LOAD_KERNEL(load_plain, load_matrices, SM75_U32x4_LDSM_N)
LOAD_KERNEL(load_transposed, load_matrices_transposed, SM75_U16x8_LDSM_T)

__global__ void copy(const uint4* from, int count) {
  uint4* to = reinterpret_cast<uint4*>(shared_memory()) + threadIdx.x;
  from += threadIdx.x;
  EITHER(copy_async(to, from, threadIdx.x < count),
         cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(*from, *to, threadIdx.x < count));
  EITHER(commit_copies(), cute::cp_async_fence());
  EITHER(wait_copies<2>(), cute::cp_async_wait<2>());
}
