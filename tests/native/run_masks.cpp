// run_masks SEED RATE STARTS... SITE_STRIDE SHAPE... UNPACKED [ROW_INDICES...]: prints a digit for
// each unit of the masks that the CUDA kernel draws on the emulator.
#include <cstdio>
#include <string>
#include <vector>

#include "cuda/steps.cuh"
#include "request.h"

using namespace mcdrop;

int main(int count, char** arguments) {
  const auto number = [&](int index) -> int64_t { return std::stoll(arguments[index]); };
  const uint64_t seed = number(1);
  std::vector<uint32_t> rows;
  for (int index = 13; index < count; ++index) rows.push_back(number(index));
  MaskJob job = make_mask_job(std::stod(arguments[2]), {number(3), number(4), number(5)}, number(6),
                              {number(7), number(8), number(9), number(10), number(11)}, number(12),
                              Address(&seed), 0, rows.empty() ? 0 : Address(rows.data()));
  const int64_t points = job.count() / job.words();
  std::vector<uint8_t> bytes(job.unpacked ? points * job.width : 4 * job.count());
  job.masks = bytes.data();
  emulator::run({2, cuda::kThreads, 0, false, false, false, ""}, [&] { cuda::write_masks(job); });
  for (int64_t point = 0; point < points; ++point) {
    for (int unit = 0; unit < job.width; ++unit) {
      printf("%d", job.unpacked ? bytes[point * job.width + unit]
                                : bytes[4 * point * job.words() + unit / 8] >> unit % 8 & 1);
    }
  }
}
