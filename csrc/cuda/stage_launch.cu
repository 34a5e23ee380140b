// The entries of the library route's kernels, and their launches.
#include "../stage_request.h"
#include "runtime.cuh"
#include "stage.cuh"
#include "stage_launch.h"

namespace mcdrop::cuda {

// __grid_constant__ lets the kernels index their arguments without a copy in local memory.
template <class Element, bool Adds>
__global__ void __launch_bounds__(kThreads, Adds ? kResidentAddBlocks : kResidentStepBlocks)
    steps_kernel(const __grid_constant__ Stage stage) {
  run_steps<Element, Adds>(stage);
}

template <class Element>
__global__ void __launch_bounds__(kThreads, kResidentMomentBlocks)
    moments_kernel(const __grid_constant__ Stage stage,
                   const __grid_constant__ MomentMemory memory) {
  run_moments<Element>(stage, memory);
}

static_assert(sizeof(Stage) + sizeof(MomentMemory) <= 4096);

void launch_steps(const Stage& stage, int device, uintptr_t stream) {
  require_simple(stage, kMaxAddends);
  const DeviceGuard guard(device);
  void* arguments[] = {const_cast<Stage*>(&stage)};
  with_element(stage.job.chain.dtype, [&](auto element) {
    using Element = decltype(element);
    const void* entry = stage.job.chain.addend_count
                            ? reinterpret_cast<const void*>(steps_kernel<Element, true>)
                            : reinterpret_cast<const void*>(steps_kernel<Element, false>);
    check(queue(entry, arguments, step_blocks(stage), 0, false, stream), "launch its steps kernel");
  });
}

void launch_moments(const Stage& stage, int device, uintptr_t stream, uintptr_t workspace) {
  require_simple(stage, 0);
  const DeviceGuard guard(device);
  const int blocks = moment_blocks(stage, attribute(cudaDevAttrMultiProcessorCount, device));
  Arena arena{reinterpret_cast<char*>(workspace)};
  MomentMemory memory(arena, stage.tile.instances(), stage.width());
  void* arguments[] = {const_cast<Stage*>(&stage), &memory};
  with_element(stage.job.chain.dtype, [&](auto element) {
    const void* entry = reinterpret_cast<const void*>(moments_kernel<decltype(element)>);
    // Under MPS or in a green context, a process has only some of the multiprocessors.
    for (int tried = blocks;; tried /= 2) {
      const cudaError_t status = queue(entry, arguments, tried, 0, true, stream);
      if (status != cudaErrorCooperativeLaunchTooLarge || tried == 1) {
        return check(status, "launch its moments kernel");
      }
      cudaGetLastError();  // clears it
    }
  });
}

}  // namespace mcdrop::cuda
