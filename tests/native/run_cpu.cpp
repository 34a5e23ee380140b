// run_cpu FOLDER THREADS METHOD: the CPU kernel outside Python, for other targets and sanitizers.
#define MCDROP_KERNEL run_baseline
#include "cpu/kernel.cpp"
#include "job_files.h"

int main(int, char** arguments) {
  JobFiles files(arguments[1]);
  const auto method = mcdrop::cpu::Method(atoi(arguments[3]));
  if (!mcdrop::cpu::run_baseline(files.job, atoi(arguments[2]), method)) return 1;
  files.write_results();
}
