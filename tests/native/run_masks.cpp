// run_masks SEED SITE RATE FIRST_SAMPLE SAMPLES FIRST_ROW ROWS WORDS: prints the words that the
// CUDA mask kernel draws on the emulator.
#include <cstdio>
#include <string>
#include <vector>

#include "cuda/steps.cuh"
#include "request.h"

using namespace mcdrop;

int main(int, char** arguments) {
  const auto number = [&](int index) { return std::stoll(arguments[index]); };
  const uint64_t seed = number(1);
  std::vector<int32_t> words(number(5) * number(7) * number(8));
  const MaskJob job =
      make_mask_job(number(2), std::stod(arguments[3]), number(4), number(5), number(6), number(7),
                    number(8), Address(&seed), Address(words.data()));
  emulator::run({2, cuda::kThreads, 0, false, false, false, ""}, [&] { cuda::write_masks(job); });
  for (const int32_t word : words) printf("%d\n", word);
}
