// The CPU kernel's entry points.
#pragma once

#include "../chain.h"
#include "../stage.h"

namespace mcdrop::cpu {

constexpr int kCheapestProduct = -1;

struct Options {
  int threads;
  // The index of a product to force on the first sampled weight layer, or kCheapestProduct. One
  // that cannot take that layer is ignored.
  int product;
  bool (*is_interrupted)();  // asked now and then during a long job, on the calling thread
};

enum class Outcome { done, interrupted, out_of_memory };

struct Kernel {
  Outcome (*run)(const Job& job, const Options& options);
  // Writes the name of each weight layer's product, and returns how many there are.
  int (*list_products)(const Job& job, int threads, const char** names);
  const char* (*product_name)(int index);
  int product_count;
  // The library route's last stage.
  Outcome (*run_moments)(const Stage& stage, const Options& options);
};

// One build of kernel.cpp each.
extern const Kernel baseline_kernel, avx2_kernel, avx512_kernel, neon_kernel;

}  // namespace mcdrop::cpu
