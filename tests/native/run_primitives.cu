// Runs every primitive in one warp and prints what each lane got. nvcc builds this for a GPU, and
// g++ for the emulator: the two must print the same.
#include <cstdio>
#include <primitives.cuh>

using namespace mcdrop;
using namespace mcdrop::cuda;

constexpr int kResults = 32, kSharedBytes = 1024;

struct Memory {
  alignas(16) uint32_t source[128];
  uint32_t results[32][kResults];
};

// Small whole numbers multiply and add exactly, however a tensor core rounds.
template <class Element>
MCDROP_DEVICE uint32_t operand(uint32_t bits) {
  const float low = int(bits >> 8 & 15) - 8, high = int(bits >> 20 & 15) - 8;
  if constexpr (sizeof(Element) == 4) {
    return bits_of(low ? low : 1) | (bits & 0x1FFF);  // TF32 must ignore these bits
  } else {
    return pack(low, high, Element{});
  }
}

template <class Element>
MCDROP_DEVICE void multiply(const uint32_t (&bits)[4], uint32_t*& to) {
  uint32_t a[4];
  for (int i = 0; i < 4; ++i) a[i] = operand<Element>(bits[i]);
  float sums[4] = {1, 2, 3, 4};
  mma(sums, a, {operand<Element>(bits[0] >> 4), operand<Element>(bits[1] >> 4)}, Element{});
  for (const float sum : sums) *to++ = bits_of(sum + 0.0f);
}

MCDROP_DEVICE void exercise(Memory* memory) {
  const int lane = thread_index();
  uint32_t* to = memory->results[lane];
  char* shared = shared_memory();
  copy_async(shared + 16 * lane, memory->source + 4 * lane, true);
  commit_copies();
  copy_async(shared + 512 + 16 * lane, memory->source + 4 * lane, lane % 3 != 0);
  commit_copies();
  wait_copies<1>();
  sync_warp();
  uint32_t plain[4], transposed[4];
  load_matrices(plain, shared + 16 * (lane * 5 % 32));
  wait_copies<0>();
  sync_block();
  load_matrices_transposed(transposed, shared + 512 + 16 * (lane * 7 % 32));
  for (int i = 0; i < 4; ++i) *to++ = plain[i], *to++ = transposed[i];

  multiply<float>(plain, to);
  multiply<Bfloat16>(plain, to);
  multiply<Float16>(plain, to);
  const float value = float_of((plain[0] & 0x87FFFFFFu) | 0x38000000u);
  *to++ = pack(value, value * 4096, Bfloat16{});
  *to++ = pack(value, value * 4096, Float16{});
  *to++ = bits_of(widen(Float16{uint16_t(plain[1] & 0xBFFF)}));
  *to++ = shuffle(plain[2], plain[3] % 32);
  *to++ = count_bits(plain[3]);
  *to++ = block_index() + 2 * block_count();
}

#ifdef __CUDACC__
__managed__ Memory memory;
__global__ void kernel() { exercise(&memory); }
bool launch() {
  kernel<<<1, 32, kSharedBytes>>>();
  return cudaGetLastError() == cudaSuccess && cudaDeviceSynchronize() == cudaSuccess;
}
#else
Memory memory;
bool launch() {
  emulator::run({1, 32, kSharedBytes, false, false, false, ""}, [] { exercise(&memory); });
  return true;
}
#endif

int main() {
  uint32_t state = 1;
  for (uint32_t& word : memory.source) {
    state = state * 747796405u + 1;
    word = state ^ state >> 15;
  }
  if (!launch()) return 1;
  for (const auto& lane : memory.results) {
    for (const uint32_t result : lane) printf("%08x ", result);
    puts("");
  }
}
