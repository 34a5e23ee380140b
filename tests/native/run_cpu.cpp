// run_cpu FOLDER THREADS METHOD: the CPU kernel outside Python, for other targets and sanitizers.
#define MCDROP_KERNEL baseline_kernel
#include "cpu/kernel.cpp"
#include "job_files.h"

using namespace mcdrop::cpu;

int main(int, char** arguments) {
  JobFiles files(arguments[1]);
  const Options options{atoi(arguments[2]), Method(atoi(arguments[3])), [] { return false; }};
  if (baseline_kernel.run(files.job, options) != Outcome::done) return 1;
  files.write_results();
}
