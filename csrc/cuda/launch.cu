// The fused kernels' entries, and their launches.
#include <cuda_runtime.h>

#include <map>
#include <mutex>

#include "launch.h"
#include "narrow.cuh"
#include "runtime.cuh"
#include "wide.cuh"

namespace mcdrop::cuda {

// __grid_constant__ lets the kernels index their arguments without a copy in local memory.
template <class Element, Kernel Size>
__global__ void __launch_bounds__(kThreads, resident_blocks(Size))
    narrow_kernel(const __grid_constant__ Job job, const __grid_constant__ Plan plan) {
  run_narrow<Element, Size>(job, plan);
}

template <class Element>
__global__ void __launch_bounds__(kThreads, resident_blocks(Kernel::wide))
    wide_kernel(const __grid_constant__ Job job, const __grid_constant__ Plan plan,
                const __grid_constant__ WideMemory memory) {
  run_wide<Element>(job, plan, memory);
}

__global__ void mask_kernel(const MaskJob job) { write_masks(job); }

static_assert(sizeof(Job) + sizeof(Plan) + sizeof(WideMemory) <= 4096);

namespace {

const void* entry_of(Kernel kernel, Dtype dtype) {
  const void* entry = nullptr;
  with_element(dtype, [&](auto element) {
    using Element = decltype(element);
    const void* entries[kKernels] = {
        reinterpret_cast<const void*>(narrow_kernel<Element, Kernel::narrow_64>),
        reinterpret_cast<const void*>(narrow_kernel<Element, Kernel::narrow_128>),
        reinterpret_cast<const void*>(wide_kernel<Element>)};
    entry = entries[int(kernel)];
  });
  return entry;
}

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace

std::string describe_build() {
  return "CUDA " + version_text(CUDART_VERSION) + " for " MCDROP_CUDA_TARGETS;
}

std::string obstacle(int device) {
  int driver = 0;
  check(cudaDriverGetVersion(&driver), "query the driver");
  if (driver == 0) return "there is no NVIDIA driver";
  if (driver / 1000 < CUDART_VERSION / 1000) {
    return "mcdrop was built with CUDA " + version_text(CUDART_VERSION) +
           ", but the driver supports only " + version_text(driver) +
           "; update the driver, or reinstall mcdrop with an older nvcc on PATH";
  }
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
  if (major < 8) {
    return "the kernel needs compute capability 8.0 or later, and this GPU has " +
           std::to_string(major) + "." +
           std::to_string(attribute(cudaDevAttrComputeCapabilityMinor, device));
  }
  if (!attribute(cudaDevAttrCooperativeLaunch, device)) {
    return "this GPU's driver mode has no cooperative launch";
  }
  return "";
}

// The first call for a device also lets every kernel use all of its shared memory. Doing so once,
// and not for each launch, keeps threads with different heads from lowering each other's limit.
static Device limits_of(int device) {
  static std::mutex mutex;
  static std::map<int, Device> known;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(device); found != known.end()) return found->second;
  const Device limits{attribute(cudaDevAttrMultiProcessorCount, device),
                      attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
                      attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device)};
  const DeviceGuard guard(device);
  for (const Dtype dtype : {Dtype::float32, Dtype::bfloat16, Dtype::float16}) {
    for (int kernel = 0; kernel < kKernels; ++kernel) {
      check(cudaFuncSetAttribute(entry_of(Kernel(kernel), dtype),
                                 cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 limits.shared_per_block),
            "load its kernels");
    }
  }
  return known[device] = limits;
}

Launch::Launch(const Job& job, int device)
    : job(job), plan(make_plan(job, limits_of(device))), device(device) {}

void Launch::run(uintptr_t workspace, uintptr_t stream) const {
  const DeviceGuard guard(device);
  Arena arena{reinterpret_cast<char*>(workspace)};
  WideMemory memory =
      plan.kernel == Kernel::wide ? WideMemory(arena, job.chain, plan) : WideMemory();
  const auto queue_portion = [&](Plan own) {
    // The runtime reads as many of these as the kernel has parameters.
    void* arguments[] = {const_cast<Job*>(&job), &own, &memory};
    const cudaError_t status = queue(entry_of(own.kernel, job.chain.dtype), arguments, own.blocks,
                                     own.shared_bytes, own.is_cooperative(), stream);
    if (status == cudaErrorCooperativeLaunchTooLarge && own.blocks > 1) {
      cudaGetLastError();  // clears it
      return false;
    }
    check(status, "launch its kernel");
    return true;
  };
  // Starting over is safe, since a point's first round reads nothing from the results.
  Plan tried = plan;
  while (!each_launch(job, tried, queue_portion)) {
    tried = with_smaller_grid(job, tried, limits_of(device));
  }
}

void draw_masks(const MaskJob& job, int device, uintptr_t stream) {
  const DeviceGuard guard(device);
  const int64_t blocks = ceil_div<int64_t>(job.count(), kThreads);
  void* arguments[] = {const_cast<MaskJob*>(&job)};
  check(queue(reinterpret_cast<const void*>(mask_kernel), arguments,
              int(least<int64_t>(blocks, 1 << 16)), 0, false, stream),
        "launch its kernel");
}

}  // namespace mcdrop::cuda
