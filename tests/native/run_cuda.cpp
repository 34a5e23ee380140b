// run_cuda FOLDER [NAME=VALUE ...]: the CUDA kernels' own source, on the emulator.
//
// Prints the plan and the emulator's counts as JSON. ELEMENT is the one dtype that it is built for.
#include <cstdio>
#include <map>

#include "cuda/narrow.cuh"
#include "cuda/plan.h"
#include "cuda/wide.cuh"
#include "job_files.h"

using namespace mcdrop;
using namespace mcdrop::cuda;

int main(int count, char** arguments) {
  std::map<std::string, std::string> given;
  for (int i = 2; i < count; ++i) {
    const std::string word = arguments[i];
    given[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  const auto option = [&](const char* name, int otherwise = 0) {
    return given.count(name) ? std::stoi(given[name]) : otherwise;
  };
  JobFiles files(arguments[1]);
  const Job& job = files.job;
  const Device device{option("multiprocessors", 2), 227 << 10, 228 << 10,
                      option("budget", 1 << 20)};
  const Plan plan = option("wide")     ? plan_wide(job, device)
                    : option("narrow") ? plan_narrow(job, device).value()
                                       : make_plan(job, device);

  const bool wide = plan.kernel == Kernel::wide;
  Arena arena{wide ? files.allocate(plan.workspace_bytes) : nullptr};
  const WideMemory memory(arena, job.chain, plan);
  const auto counts =
      emulator::run({plan.blocks, kThreads, plan.shared_bytes, wide, option("reversed") != 0,
                     option("counting") != 0, given["removed"]},
                    [&] {
                      if (plan.kernel == Kernel::narrow_64)
                        run_narrow<ELEMENT, Kernel::narrow_64>(job, plan);
                      if (plan.kernel == Kernel::narrow_128)
                        run_narrow<ELEMENT, Kernel::narrow_128>(job, plan);
                      if (wide) run_wide<ELEMENT>(job, plan, memory);
                    });
  files.write_results();

  const char* names[kKernels] = {"narrow_64", "narrow_128", "wide"};
  printf(R"({"kernel": "%s", "blocks": %ld, "rounds": %d, "compact": %d, "products": [)",
         names[int(plan.kernel)], plan.tiling.blocks(job), plan.tiling.rounds(job), plan.compact);
  for (int i = 0; wide && i < job.chain.layer_count; ++i) {
    printf(R"(%s"%s%s")", i ? ", " : "", plan.products[i].large ? "large" : "small",
           plan.products[i].splits > 1 ? " split" : "");
  }
  printf(R"(], "global_read": %ld, "global_written": %ld, "shared_passes": %ld, )"
         R"("shared_conflicts": %ld, "tensor_operations": %ld, "grid_barriers": %ld})",
         counts.global_read, counts.global_written, counts.shared_passes, counts.shared_conflicts,
         counts.tensor_operations, counts.grid_barriers);
}
