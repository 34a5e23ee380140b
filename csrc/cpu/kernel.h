// The CPU kernel's entry points.
#pragma once

#include "../chain.h"

namespace mcdrop::cpu {

// How the first sampled layer uses the fact that all samples of a point share its input.
enum class Method : int {
  cheapest,  // whichever of the others the cost model prefers
  expand,    // it does not: each sample gets a masked copy, as in later layers
  add,       // each sample adds the weight rows of its kept inputs
  subtract,  // the full product once, less each sample's dropped inputs
  subsets,   // each sample adds one tabulated sum for every four inputs
};

// Returns false if it could not get its workspace.
using Kernel = bool(const Job& job, int threads, Method method);

// One build of kernel.cpp each.
Kernel run_baseline, run_avx2, run_avx512, run_neon;

}  // namespace mcdrop::cpu
