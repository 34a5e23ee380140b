// The Python module. It takes addresses and sizes, and knows nothing of torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <new>

#include "cpu/dispatch.h"
#include "request.h"

#ifdef MCDROP_WITH_CUDA
#include "cuda/launch.h"
#endif

namespace py = pybind11;
using namespace mcdrop;

namespace {

// Runs Python's signal handlers, and says whether one of them raised.
bool is_interrupted() {
  const py::gil_scoped_acquire gil;
  return PyErr_CheckSignals() != 0;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  using Addresses = const std::vector<Address>&;
  static const auto sets = cpu::instruction_sets();
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::list names;
  for (const auto& set : sets) names.append(set.name);
  module.attr("INSTRUCTION_SETS") = names;
  module.attr("MAX_LAYERS") = kMaxLayers;
  module.attr("MAX_STEPS") = kMaxSteps;

  py::class_<Job> job(module, "Job");
  job.def(py::init(&make_job));
  job.def("run_cpu", [](const Job& sizes, Addresses addresses, int64_t row_offset,
                        int64_t sample_offset, int threads, size_t set, int method) {
    require_within("the number of threads", threads, 1, 1 << 16);
    require_within("the method's code", method, 0, int(cpu::Method::subsets));
    const Job job = mcdrop::bind(sizes, addresses, row_offset, sample_offset);
    const cpu::Outcome outcome = [&] {
      const py::gil_scoped_release released;
      return sets.at(set).kernel->run(job, {threads, cpu::Method(method), is_interrupted});
    }();
    if (outcome == cpu::Outcome::interrupted) throw py::error_already_set();
    if (outcome == cpu::Outcome::out_of_memory) throw std::bad_alloc();
  });

  py::class_<MaskJob> masks(module, "MaskJob");
  masks.def(py::init(&make_mask_job));
  masks.def(
      "run_cpu",
      [](const MaskJob& job, int threads) {
        require_within("the number of threads", threads, 1, 1 << 16);
        sets[0].kernel->draw_masks(job, threads);
      },
      without_gil);

#ifdef MCDROP_WITH_CUDA
  module.attr("CUDA_BUILD") = cuda::describe_build();
  module.def("cuda_obstacle", &cuda::obstacle);
  py::class_<cuda::Launch>(module, "CudaLaunch")
      .def_property_readonly("workspace_bytes",
                             [](const cuda::Launch& launch) { return launch.plan.workspace_bytes; })
      .def("run", &cuda::Launch::run, without_gil);
  job.def("plan_cuda", [](const Job& sizes, Addresses addresses, int64_t row_offset,
                          int64_t sample_offset, int device) {
    return cuda::Launch(mcdrop::bind(sizes, addresses, row_offset, sample_offset), device);
  });
  masks.def("run_cuda", &cuda::draw_masks, without_gil);
#else
  module.attr("CUDA_BUILD") = py::none();
#endif
}
