// run_launch FOLDER [NAME=VALUE ...]: launch.cu itself, against a stand-in CUDA runtime.
//
// Prints as JSON any error, and what the runtime was asked to launch.
#include <cstdio>

#define MCDROP_CUDA_TARGETS "the emulator"
#include "cuda/launch.cu"
#include "job_files.h"
#include "options.h"

using namespace mcdrop;
using namespace mcdrop::cuda;
using emulator::runtime;

template <class... Elements>
void add_kernels() {
  (runtime.add_kernel(narrow_kernel<Elements, Kernel::narrow_64>), ...);
  (runtime.add_kernel(narrow_kernel<Elements, Kernel::narrow_128>), ...);
  (runtime.add_kernel(wide_kernel<Elements>), ...);
  runtime.add_kernel(mask_kernel);
}

int main(int count, char** arguments) {
  const Options option(count, arguments);
  const int multiprocessors = option("multiprocessors", 2), device = option("device");
  add_kernels<float, Bfloat16, Float16>();
  runtime.driver = option("driver", CUDART_VERSION);
  runtime.resident_blocks = option("resident_blocks", multiprocessors);
  runtime.attributes = {{cudaDevAttrComputeCapabilityMajor, option("major", 8)},
                        {cudaDevAttrComputeCapabilityMinor, 5},
                        {cudaDevAttrCooperativeLaunch, option("cooperative", 1)},
                        {cudaDevAttrMultiProcessorCount, multiprocessors},
                        {cudaDevAttrMaxSharedMemoryPerBlockOptin, 99 << 10},
                        {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 100 << 10}};

  JobFiles files(arguments[1]);
  std::string error, description;
  int32_t word = 0;
  try {
    error = obstacle(device);
    if (error.empty() && option("masks")) {
      draw_masks(make_mask_job(0.5, {0, 0, 0}, 0, {1, 1, 1, 1, 32}, false, Address(files.job.seed),
                               Address(&word)),
                 device, option("stream"));
    } else if (error.empty()) {
      const Launch launch(files.job, device);
      description = describe(launch.job.chain, launch.plan);
      const int64_t bytes = launch.plan.workspace_bytes;  // torch's empty tensors have no address
      launch.run(bytes ? Address(files.allocate(bytes)) : 0, option("stream"));
    }
  } catch (const std::runtime_error& thrown) {
    error = thrown.what();
  }
  files.write_results();

  printf(R"({"error": "%s", "description": "%s", "word": %d, "current_device": %d, )"
         R"("error_left": %d, "attempts": [)",
         error.c_str(), description.c_str(), word, runtime.device, runtime.last_error);
  for (const auto& attempt : runtime.attempts) {
    printf(R"(%s{"blocks": %d, "device": %d, "stream": %lu, "cooperative": %d, "failed": %d})",
           &attempt == runtime.attempts.data() ? "" : ", ", attempt.blocks, attempt.device,
           attempt.stream, attempt.cooperative, attempt.status != cudaSuccess);
  }
  puts("]}");
}
