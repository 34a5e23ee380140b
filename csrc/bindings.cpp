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

PYBIND11_MODULE(_native, module) {
  static const auto sets = cpu::instruction_sets();
  py::list names;
  for (const auto& set : sets) names.append(set.name);
  module.attr("INSTRUCTION_SETS") = names;
  module.attr("MAX_LAYERS") = kMaxLayers;
  module.attr("MAX_STEPS") = kMaxSteps;

  py::class_<Job> job(module, "Job");
  job.def(py::init(&make_job));
  job.def(
      "run_cpu",
      [](const Job& job, int threads, size_t set, int method) {
        require_within("the number of threads", threads, 1, 1 << 16);
        require_within("the method's code", method, 0, int(cpu::Method::subsets));
        if (!sets.at(set).run(job, threads, cpu::Method(method))) throw std::bad_alloc();
      },
      py::call_guard<py::gil_scoped_release>());

#ifdef MCDROP_WITH_CUDA
  module.attr("CUDA_BUILD") = cuda::describe_build();
  module.def("cuda_obstacle", &cuda::obstacle);
  py::class_<cuda::Plan>(module, "CudaPlan")
      .def_readonly("workspace_bytes", &cuda::Plan::workspace_bytes);
  job.def("plan_cuda",
          [](const Job& job, int device) { return cuda::make_plan(job, cuda::limits_of(device)); });
  job.def(
      "run_cuda",
      [](const Job& job, const cuda::Plan& plan, Address workspace, int device, Address stream) {
        cuda::launch(job, plan, reinterpret_cast<void*>(workspace), device, stream);
      },
      py::call_guard<py::gil_scoped_release>());
#else
  module.attr("CUDA_BUILD") = py::none();
#endif
}
