// Chooses among the builds of the CPU kernel at run time.
#pragma once

#include <string_view>
#include <vector>

#include "convolution.h"
#include "kernel.h"
#include "passes.h"
#include "sequences.h"

namespace mcdrop::cpu {

struct InstructionSet {
  std::string_view name;
  const Kernel* kernel;
  const Passes* passes;
  const Sequences* sequences;
  Convolve* convolve;
};

// Those that this machine can run, fastest first.
inline std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  __builtin_cpu_init();  // this may run among the static initialisers
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi") && __builtin_cpu_supports("popcnt");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back(
        {"avx512", &avx512_kernel, &avx512_passes, &avx512_sequences, avx512_convolution});
  }
  if (avx2) sets.push_back({"avx2", &avx2_kernel, &avx2_passes, &avx2_sequences, avx2_convolution});
#endif
#if defined(__aarch64__)
  sets.push_back({"neon", &neon_kernel, &neon_passes, &neon_sequences, neon_convolution});
#else
  sets.push_back(
      {"baseline", &baseline_kernel, &baseline_passes, &baseline_sequences, baseline_convolution});
#endif
  return sets;
}

// In the order by which Options names them. Every build has the same.
inline std::vector<std::string_view> product_names() {
  const Kernel& kernel = *instruction_sets()[0].kernel;
  std::vector<std::string_view> names;
  for (int i = 0; i < kernel.product_count; ++i) names.push_back(kernel.product_name(i));
  return names;
}

}  // namespace mcdrop::cpu
