// A GPU on the host. Each CUDA thread is a fiber, and each warp runs until it meets a barrier, so
// that it gets as far ahead of the others as the kernel's barriers let it.
//
// machine.cpp is built without ThreadSanitizer. It never touches the kernel's memory: the host's
// primitives.cuh does that, in each thread's own name.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace emulator {

struct CallSite {
  const char* file;
  int line;

  // Not an aggregate's defaults, which would name this header.
  CallSite(const char* file = __builtin_FILE(), int line = __builtin_LINE())
      : file(file), line(line) {}
};

[[noreturn]] void fail(const char* what, CallSite site);

struct Launch {
  int blocks, threads, shared_bytes;
  bool cooperative;
  bool reversed;  // the order in which blocks, warps and lanes get their turns
  bool counting;
  std::string removed;  // "file:line" of a barrier or wait to leave out, as a planted fault
};

struct Counts {
  int64_t global_read, global_written;  // bytes, in whole 32-byte sectors for each warp's access
  int64_t shared_passes, shared_conflicts;  // the passes that bank conflicts add to the least
  int64_t tensor_operations, grid_barriers;
};

Counts run(const Launch& launch, const std::function<void()>& kernel);

int thread_index();
int block_index();
int block_count();
char* shared_memory();
bool is_shared(const void* address);

bool is_removed(CallSite site);

enum class Scope { warp, block, grid };
void barrier(Scope scope, CallSite site);

// What a lane gives to a warp-wide operation, and gets back.
struct Registers {
  uint32_t words[10];
};

enum class Operation { shuffle, load_matrices, load_transposed, mma_tf32, mma_bf16, mma_f16 };
Registers collective(Operation operation, Registers given, CallSite site);

// Checks an access's alignment, and counts it. Its bounds are AddressSanitizer's to check.
void access(const void* address, int bytes, bool write, CallSite site);

struct Copy {
  void* to;
  uint32_t words[4];
};
void start_copy(Copy copy);
void commit_copies();
// The oldest copy outside the latest `pending` groups, or one with a null target.
Copy finished_copy(int pending);

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

template <class To, class From>
To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

}  // namespace emulator
