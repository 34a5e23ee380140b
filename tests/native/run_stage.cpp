// run_stage FOLDER: one launch of a CUDA kernel of the library route, on the emulator.
//
// test_emulated_stages.py writes the folder. Each file is an allocation of exactly its size, so
// that AddressSanitizer sees any overrun, and is written back afterwards.
#include <malloc.h>

#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <map>

#include "cuda/stage_launch.cu"
#include "stage_request.h"

using namespace mcdrop;
using namespace mcdrop::cuda;

int main(int, char** arguments) {
  std::filesystem::current_path(arguments[1]);
  std::ifstream text("stage.txt");
  std::string kernel, dtype, output;
  int multiprocessors, step_count;
  int64_t inputs, rows, positions, samples, row_offset, first_sample;
  bool reversed, shared_masks, samples_first;
  std::array<int64_t, 2> strides;
  double z;
  TileRequest tile;
  text >> kernel >> multiprocessors >> reversed >> dtype >> inputs >> rows >> positions >> output >>
      samples >> shared_masks >> z >> strides[0] >> strides[1] >> samples_first >> row_offset >>
      first_sample;
  for (int64_t& field : tile) text >> field;
  text >> step_count;
  std::deque<std::string> names(step_count);
  std::vector<StepRequest> steps;
  for (std::string& name : names) {
    double value;
    int64_t site;
    text >> name >> value >> site;
    steps.emplace_back(name, value, site);
  }

  // The rest are the files of the bias, the row indices and the addresses. One that comes twice is
  // one buffer.
  std::map<std::string, char*> buffers;
  std::vector<Address> addresses;
  for (std::string name; text >> name;) {
    if (name != "none" && !buffers.count(name)) {
      const auto bytes = std::filesystem::file_size(name);
      buffers[name] = static_cast<char*>(memalign(256, bytes));
      std::ifstream(name, std::ios::binary).read(buffers[name], bytes);
    }
    addresses.push_back(name == "none" ? 0 : reinterpret_cast<Address>(buffers[name]));
  }
  const Stage stage =
      make_stage(make_job(dtype, inputs, steps, rows, positions, output, samples, shared_masks, z),
                 {addresses.begin() + 2, addresses.end()}, addresses[0], strides, tile, row_offset,
                 first_sample, samples_first, addresses[1]);

  const int64_t workspace_bytes = moment_workspace_bytes(stage.tile.instances(), stage.width());
  Arena arena{static_cast<char*>(memset(memalign(256, workspace_bytes), 0xFF, workspace_bytes))};
  emulator::Runtime& runtime = emulator::runtime;
  runtime.reversed = reversed;
  runtime.attributes = {{cudaDevAttrMultiProcessorCount, 2 * multiprocessors}};
  // Half the card, as under MPS, so that a full grid is refused and the launch tries again.
  runtime.resident_blocks = kResidentMomentBlocks * multiprocessors;
  with_element(stage.job.chain.dtype, [&](auto element) {
    runtime.add_kernel(steps_kernel<decltype(element), false>);
    runtime.add_kernel(steps_kernel<decltype(element), true>);
    runtime.add_kernel(moments_kernel<decltype(element)>);
  });
  if (kernel == "moments") {
    launch_moments(stage, 1, 0, Address(arena.base));
  } else {
    launch_steps(stage, 1, 0);
  }
  free(arena.base);

  for (const auto& [name, buffer] : buffers) {
    const auto bytes = std::filesystem::file_size(name);
    std::ofstream(name, std::ios::binary).write(buffer, bytes);
    free(buffer);
  }
}
