// Reads a job that programs.py wrote to a folder, and writes its results back.
//
// Every buffer is an allocation of exactly its size, so that AddressSanitizer sees any overrun.
#pragma once

#include <malloc.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <memory>
#include <string>
#include <vector>

#include "request.h"

class JobFiles {
 public:
  mcdrop::Job job;

  explicit JobFiles(const std::filesystem::path& folder) : folder_(folder) {
    std::ifstream text(folder / "job.txt");
    std::string dtype, output;
    int step_count, tensor_count, result_count;
    int64_t inputs, rows, positions, samples, row_offset, misalignment;
    bool shared_masks, sampled_input;
    double z;
    text >> dtype >> inputs >> rows >> positions >> output >> samples >> shared_masks >> z >>
        sampled_input >> row_offset >> misalignment >> tensor_count >> result_count >> step_count;
    std::deque<std::string> names(step_count);
    std::vector<mcdrop::StepRequest> steps;
    for (std::string& name : names) {
      double value;
      int64_t site;
      text >> name >> value >> site;
      steps.emplace_back(name, value, site);
    }
    std::vector<mcdrop::Address> addresses{read("seed", 0)};
    for (int i = 0; i < tensor_count; ++i) {
      addresses.push_back(read("tensor" + std::to_string(i), misalignment));
    }
    for (int i = 0; i < result_count; ++i) {
      results_.push_back(read("result" + std::to_string(i), 0));
      addresses.push_back(results_.back());
    }
    job = mcdrop::bind(mcdrop::make_job(dtype, inputs, steps, rows, positions, output, samples,
                                        shared_masks, z, false, sampled_input),
                       addresses, row_offset, 0, read("row_indices", 0));
  }

  // Full of NaN.
  char* allocate(size_t bytes) {
    owned_.push_back({memalign(256, bytes), free});
    return static_cast<char*>(memset(owned_.back().get(), 0xFF, bytes));
  }

  void write_results() const {
    for (size_t i = 0; i < results_.size(); ++i) {
      const auto path = folder_ / ("result" + std::to_string(i));
      const auto bytes = std::filesystem::file_size(path);
      std::ofstream(path, std::ios::binary).write(reinterpret_cast<char*>(results_[i]), bytes);
    }
  }

 private:
  // Zero if there is no such file.
  mcdrop::Address read(const std::string& name, size_t misalignment) {
    if (!std::filesystem::exists(folder_ / name)) return 0;
    const auto bytes = std::filesystem::file_size(folder_ / name);
    char* start = allocate(bytes + misalignment) + misalignment;
    std::ifstream(folder_ / name, std::ios::binary).read(start, bytes);
    return reinterpret_cast<mcdrop::Address>(start);
  }

  std::filesystem::path folder_;
  std::vector<std::unique_ptr<void, void (*)(void*)>> owned_;
  std::vector<mcdrop::Address> results_;
};
