// The Python module. It takes addresses and sizes, and knows nothing of torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdlib>
#include <new>

#include "chunk_request.h"
#include "convolution_request.h"
#include "cpu/dispatch.h"
#include "pooling_request.h"
#include "request.h"
#include "sequence_request.h"
#include "stage_request.h"

#ifdef MCDROP_WITH_CUDA
#include "cuda/launch.h"
#include "cuda/stage_launch.h"
#endif

namespace py = pybind11;
using namespace mcdrop;

namespace {

// Runs Python's signal handlers, and says whether one of them raised.
bool is_interrupted() {
  const py::gil_scoped_acquire gil;
  return PyErr_CheckSignals() != 0;
}

using Addresses = const std::vector<Address>&;

const std::vector<cpu::InstructionSet> kInstructionSets = cpu::instruction_sets();
const std::vector<std::string_view> kCpuProducts = cpu::product_names();

int checked_threads(int threads) {
  require_within("the number of threads", threads, 1, 1 << 16);
  return threads;
}

const cpu::InstructionSet& cpu_build(int instruction_set) {
  require_within("instruction_set", instruction_set, 0, kInstructionSets.size() - 1);
  return kInstructionSets[instruction_set];
}

const cpu::Kernel& cpu_kernel(int instruction_set) { return *cpu_build(instruction_set).kernel; }

// Calls `run` without the GIL, and raises what stopped it.
template <class Run>
void run_released(Run run) {
  const cpu::Outcome outcome = [&] {
    const py::gil_scoped_release released;
    return run();
  }();
  if (outcome == cpu::Outcome::interrupted) throw py::error_already_set();
  if (outcome == cpu::Outcome::out_of_memory) throw std::bad_alloc();
}

void run_cpu(const Job& sizes, Addresses addresses, int64_t row_offset, int64_t first_sample,
             int threads, int instruction_set, std::string_view product, Address row_indices) {
  const cpu::Kernel& kernel = cpu_kernel(instruction_set);
  const cpu::Options options{
      checked_threads(threads),
      product.empty() ? cpu::kCheapestProduct : index_of("product", product, kCpuProducts),
      is_interrupted};
  const Job job = mcdrop::bind(sizes, addresses, row_offset, first_sample, row_indices);
  run_released([&] { return kernel.run(job, options); });
}

// `Entry` is a member of cpu::Passes that says whether it had memory enough.
template <class Work, auto Entry>
void run_pass(const Work& work, int threads, int instruction_set) {
  const cpu::Passes& passes = *cpu_build(instruction_set).passes;
  if (!(passes.*Entry)(work, checked_threads(threads))) throw std::bad_alloc();
}

void run_moments_on_cpu(const Stage& stage, int threads, int instruction_set) {
  require_simple(stage, 0);
  const cpu::Kernel& kernel = cpu_kernel(instruction_set);
  const cpu::Options options{checked_threads(threads), cpu::kCheapestProduct, is_interrupted};
  run_released([&] { return kernel.run_moments(stage, options); });
}

std::string describe_cpu(const Job& job, int threads) {
  const char* names[kMaxLayers];
  const int count = kInstructionSets[0].kernel->list_products(job, checked_threads(threads), names);
  std::string text;
  for (int i = 0; i < count; ++i) text.append(i ? ", " : "").append(names[i]);
  return text;
}

void draw_masks_on_cpu(const MaskJob& job, int threads) {
  kInstructionSets[0].passes->draw_masks(job, checked_threads(threads));
}

template <auto kEntry, class SequenceJob>
void run_sequences_on_cpu(const SequenceJob& job, int threads, int instruction_set) {
  require_within("instruction_set", instruction_set, 0, kInstructionSets.size() - 1);
  const auto entry = kInstructionSets[instruction_set].sequences->*kEntry;
  const cpu::Options options{checked_threads(threads), cpu::kCheapestProduct, is_interrupted};
  run_released([&] { return entry(job, options); });
}

void normalise_groups_on_cpu(int64_t images, int64_t positions, int64_t channels, int64_t groups,
                             double epsilon, Address input, Address weight, Address bias,
                             Address output, int threads, int instruction_set) {
  require_within("the number of positions", images * positions, 1, INT64_MAX);
  require_within("the number of groups", groups, 1, checked_width("channels", channels));
  require_within("the channels that the groups leave over", channels % groups, 0, 0);
  const auto floats = [](Address address) { return reinterpret_cast<float*>(address); };
  const cpu::GroupNorm job{images,        positions,      int(channels), int(groups),   epsilon,
                           floats(input), floats(weight), floats(bias),  floats(output)};
  if (!cpu_build(instruction_set).passes->normalise_groups(job, checked_threads(threads))) {
    throw std::bad_alloc();
  }
}

void convolve_on_cpu(const cpu::Convolution& sizes, int64_t samples, bool shared,
                     std::array<Address, 5> addresses, double scale, int threads,
                     int instruction_set) {
  const cpu::Convolution job = mcdrop::bind(sizes, samples, shared, addresses, scale);
  const auto convolve = cpu_build(instruction_set).convolve;
  run_released([&] { return convolve(job, checked_threads(threads)); });
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  using namespace py::literals;
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::list names;
  for (const auto& set : kInstructionSets) names.append(set.name);
  module.attr("INSTRUCTION_SETS") = names;
  module.attr("CPU_PRODUCTS") = kCpuProducts;
  module.attr("MAX_LAYERS") = kMaxLayers;
  module.attr("MAX_STEPS") = kMaxSteps;
  module.attr("MAX_ADDENDS") = kMaxAddends;
  module.attr("MAX_WIDTH") = kMaxWidth;
  module.attr("MAX_STAGE_SAMPLES") = kMaxStageSamples;
  // Every call reads this, and os.environ takes several times as long.
  module.def("route_variable", []() -> const char* { return std::getenv("MCDROP_ROUTE"); });

  py::class_<Job> job(module, "Job");
  job.def(py::init(&make_job), "dtype"_a, "inputs"_a, "steps"_a, "rows"_a, "positions"_a,
          "output"_a, "samples"_a, "shared_masks"_a, "z"_a, "allow_tf32"_a = false,
          "sampled_input"_a = false);
  job.def("run_cpu", &run_cpu, "addresses"_a, "row_offset"_a, "first_sample"_a, "threads"_a,
          "instruction_set"_a = 0, "product"_a = "", "row_indices"_a = 0);
  job.def("describe_cpu", &describe_cpu, "threads"_a);

  py::class_<MaskJob> masks(module, "MaskJob");
  masks.def(py::init(&make_mask_job), "rate"_a, "starts"_a, "site_stride"_a, "shape"_a,
            "unpacked"_a, "seed"_a, "masks"_a, "row_indices"_a = 0);
  masks.def("run_cpu", &draw_masks_on_cpu, "threads"_a, without_gil);

  py::class_<Chunk> chunk(module, "Chunk");
  chunk.def(py::init(&make_chunk), "values"_a, "dtype"_a, "output"_a, "form"_a, "sizes"_a,
            "strides"_a, "first_sample"_a, "samples"_a, "margin"_a, "results"_a);
  chunk.def("summarise_cpu", &run_pass<Chunk, &cpu::Passes::summarise>, "threads"_a,
            "instruction_set"_a, without_gil);

  py::class_<Pooling> pooling(module, "Pooling");
  pooling.def(py::init(&make_pooling), "axes"_a, "examples"_a, "channels"_a, "relu"_a, "input"_a,
              "output"_a);
  pooling.def("run_cpu", &run_pass<Pooling, &cpu::Passes::max_pool>, "threads"_a,
              "instruction_set"_a, without_gil);

  py::class_<Stage> stage(module, "Stage");
  stage.def(py::init(&make_stage), "job"_a, "addresses"_a, "bias"_a, "strides"_a, "tile"_a,
            "row_offset"_a, "first_sample"_a, "samples_first"_a, "row_indices"_a = 0);
  stage.def("steps_cpu", &run_pass<Stage, &cpu::Passes::run_steps>, "threads"_a,
            "instruction_set"_a, without_gil);
  stage.def("moments_cpu", &run_moments_on_cpu, "threads"_a, "instruction_set"_a);

  py::class_<cpu::Dropout>(module, "Dropout")
      .def(py::init(&make_dropout), "site"_a, "rate"_a, "seed"_a, "first_sample"_a, "row_offset"_a,
           "shared_masks"_a);
  py::class_<cpu::Recurrence>(module, "Recurrence")
      .def(py::init(&make_recurrence), "cell"_a, "reverse"_a, "samples"_a, "rows"_a, "steps"_a,
           "inputs"_a, "width"_a, "input"_a, "weights"_a, "initial"_a, "final"_a, "output"_a,
           "places"_a, "dropout"_a)
      .def("run_cpu", &run_sequences_on_cpu<&cpu::Sequences::recur, cpu::Recurrence>, "threads"_a,
           "instruction_set"_a);
  py::class_<cpu::Attention>(module, "Attention")
      .def(py::init(&make_attention), "batch"_a, "queries"_a, "keys"_a, "key_width"_a,
           "value_width"_a, "scale"_a, "query"_a, "key"_a, "bias"_a, "value"_a, "output"_a,
           "places"_a, "dropout"_a)
      .def("run_cpu", &run_sequences_on_cpu<&cpu::Sequences::attend, cpu::Attention>, "threads"_a,
           "instruction_set"_a);

  module.def("normalise_groups_cpu", &normalise_groups_on_cpu, "images"_a, "positions"_a,
             "channels"_a, "groups"_a, "epsilon"_a, "input"_a, "weight"_a, "bias"_a, "output"_a,
             "threads"_a, "instruction_set"_a, without_gil);
  module.attr("CONVOLUTION_PANEL_OUTPUTS") = cpu::kPanelOutputs;
  py::class_<cpu::Convolution>(module, "Convolution")
      .def(py::init(&make_convolution), "rows"_a, "channels"_a, "outputs"_a, "taps"_a, "lines"_a,
           "line_length"_a, "tap_offsets"_a, "line_starts"_a, "strides"_a)
      .def("run_cpu", &convolve_on_cpu, "samples"_a, "shared"_a, "addresses"_a, "scale"_a,
           "threads"_a, "instruction_set"_a);

#ifdef MCDROP_WITH_CUDA
  module.attr("CUDA_BUILD") = cuda::describe_build();
  module.def("cuda_obstacle", &cuda::obstacle, "device"_a);
  py::class_<cuda::Launch>(module, "CudaLaunch")
      .def_property_readonly("workspace_bytes",
                             [](const cuda::Launch& launch) { return launch.plan.workspace_bytes; })
      .def_property_readonly(
          "description",
          [](const cuda::Launch& launch) { return cuda::describe(launch.job.chain, launch.plan); })
      .def("run", &cuda::Launch::run, "workspace"_a, "stream"_a, without_gil);
  job.def(
      "plan_cuda",
      [](const Job& sizes, Addresses addresses, int64_t row_offset, int64_t first_sample,
         int device, Address row_indices) {
        return cuda::Launch(mcdrop::bind(sizes, addresses, row_offset, first_sample, row_indices),
                            device);
      },
      "addresses"_a, "row_offset"_a, "first_sample"_a, "device"_a, "row_indices"_a = 0);
  masks.def("run_cuda", &cuda::draw_masks, "device"_a, "stream"_a, without_gil);
  module.def("moment_workspace_bytes", &cuda::moment_workspace_bytes, "instances"_a, "width"_a);
  stage.def("steps_cuda", &cuda::launch_steps, "device"_a, "stream"_a, without_gil);
  stage.def("moments_cuda", &cuda::launch_moments, "device"_a, "stream"_a, "workspace"_a,
            without_gil);
#else
  module.attr("CUDA_BUILD") = py::none();
#endif
}
