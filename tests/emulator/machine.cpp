#include "machine.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "fiber.h"
#include "traffic.h"
#include "warp_operations.h"

// Present only in a ThreadSanitizer build.
extern "C" {
__attribute__((weak)) void* __tsan_get_current_fiber();
__attribute__((weak)) void* __tsan_create_fiber(unsigned flags);
__attribute__((weak)) void __tsan_destroy_fiber(void* fiber);
__attribute__((weak)) void __tsan_switch_to_fiber(void* fiber, unsigned flags);
__attribute__((weak)) void __tsan_acquire(void* address);
__attribute__((weak)) void __tsan_release(void* address);
}

namespace emulator {
namespace {

constexpr size_t kStackBytes = 256 << 10;
constexpr unsigned kTsanNoSync = 1;
constexpr int kMostCopies = 64;

// Why a thread has stopped. The first three are the barriers, in the order of Scope.
enum class Stop { warp, block, grid, operation, exit };

struct Fiber {
  void* stack;
  void* tsan;
};

// Two addresses for ThreadSanitizer to tie a barrier's threads to. With one, a thread that had run
// on to the next barrier would seem to be ordered before those still leaving this one.
struct Meeting {
  uint64_t turns[2];
};

struct Thread {
  Fiber fiber;
  int index;
  Stop stop;
  Operation operation;
  CallSite site;
  int barriers[3];
  Copy copies[kMostCopies];
  int groups[kMostCopies];
  int started, finished, committed;
};

struct Warp {
  Thread lanes[kLanes];
  WarpRegisters registers;
  Meeting meeting;
  Traffic traffic;
};

struct Block {
  int index;
  char* shared;
  std::vector<Warp> warps;
  Meeting meeting;
};

struct {
  Launch launch;
  const std::function<void()>* kernel;
  Counts counts;
  Fiber scheduler;
  Meeting meeting;
  uint64_t end;
  Block* block;
  Warp* warp;
  Thread* thread;
} now;

void switch_fiber(Fiber& from, const Fiber& to) {
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.tsan, kTsanNoSync);
  emulator_switch(&from.stack, to.stack);
}

void pause(Stop stop, CallSite site) {
  now.thread->stop = stop;
  now.thread->site = site;
  switch_fiber(now.thread->fiber, now.scheduler);
}

void thread_main() {
  (*now.kernel)();
  if (now.thread->finished != now.thread->started) fail("a copy was never waited for", {});
  if (__tsan_release) __tsan_release(&now.end);
  pause(Stop::exit, {});
}

// Runs each item, in the launch's order. They must all stop at the same place, which it returns.
template <class Items, class Run>
const Thread& run_all(Items& items, const char* disagreement, Run run) {
  const Thread* first = nullptr;
  const int count = int(std::size(items));
  for (int i = 0; i < count; ++i) {
    const Thread& stopped = run(items[now.launch.reversed ? count - 1 - i : i]);
    if (!first) first = &stopped;
    if (stopped.stop != first->stop || stopped.site.line != first->site.line ||
        stopped.site.file != first->site.file) {
      fail(disagreement, stopped.stop == Stop::exit ? first->site : stopped.site);
    }
  }
  return *first;
}

const Thread& run_thread(Thread& thread) {
  now.thread = &thread;
  switch_fiber(now.scheduler, thread.fiber);
  return thread;
}

const Thread& run_warp(Warp& warp) {
  now.warp = &warp;
  for (;;) {
    const Thread& stopped = run_all(warp.lanes, "a warp's lanes did not all come here", run_thread);
    warp.traffic.settle(now.counts);
    if (stopped.stop == Stop::operation) {
      perform(stopped.operation, warp.registers);
      now.counts.tensor_operations += stopped.operation >= Operation::mma_tf32;
    } else if (stopped.stop != Stop::warp) {
      return stopped;
    }
  }
}

const Thread& run_block(Block& block) {
  now.block = &block;
  for (;;) {
    const Thread& stopped = run_all(block.warps, "a block's warps did not all come here", run_warp);
    if (stopped.stop != Stop::block) return stopped;
  }
}

template <class Body>
void each_thread(std::vector<Block>& blocks, Body body) {
  for (Block& block : blocks) {
    for (int i = 0; i < now.launch.threads; ++i) body(block.warps[i / kLanes].lanes[i % kLanes], i);
  }
}

}  // namespace

void fail(const char* what, CallSite site) {
  fprintf(stderr, "emulator: %s, at %s:%d\n", what, site.file, site.line);
  _exit(3);
}

Counts run(const Launch& launch, const std::function<void()>& kernel) {
  now.launch = launch;
  now.kernel = &kernel;
  now.counts = {};
  std::vector<Block> blocks(launch.blocks);
  for (Block& block : blocks) {
    block.index = int(&block - blocks.data());
    block.warps.resize(launch.threads / kLanes);
    void* shared = nullptr;
    if (posix_memalign(&shared, 128, launch.shared_bytes)) fail("out of memory", {});
    block.shared = static_cast<char*>(memset(shared, 0xFF, launch.shared_bytes));
  }
  const size_t stack_bytes = kStackBytes * launch.blocks * launch.threads;
  char* const stacks = static_cast<char*>(mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE,
                                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  char* top = stacks;
  if (__tsan_get_current_fiber) now.scheduler.tsan = __tsan_get_current_fiber();
  each_thread(blocks, [&](Thread& thread, int index) {
    thread.index = index;
    thread.fiber = {prepare_stack(top += kStackBytes, thread_main),
                    __tsan_create_fiber ? __tsan_create_fiber(0) : nullptr};
  });

  while (run_all(blocks, "the grid's blocks did not all come here", run_block).stop != Stop::exit) {
    ++now.counts.grid_barriers;
  }

  if (__tsan_acquire) {
    __tsan_acquire(&now.end);
    each_thread(blocks, [](Thread& thread, int) { __tsan_destroy_fiber(thread.fiber.tsan); });
  }
  munmap(stacks, stack_bytes);
  for (Block& block : blocks) free(block.shared);
  return now.counts;
}

int thread_index() { return now.thread->index; }
int block_index() { return now.block->index; }
int block_count() { return now.launch.blocks; }
char* shared_memory() { return now.block->shared; }

bool is_shared(const void* address) {
  return uintptr_t(address) - uintptr_t(now.block->shared) < uintptr_t(now.launch.shared_bytes);
}

bool is_removed(CallSite site) {
  const char* removed = now.launch.removed.c_str();
  const char *colon = strchr(removed, ':'), *name = strrchr(site.file, '/') + 1;
  return colon && atoi(colon + 1) == site.line && strncmp(removed, name, colon - removed) == 0;
}

void barrier(Scope scope, CallSite site) {
  if (is_removed(site)) return;
  if (scope == Scope::grid && !now.launch.cooperative) fail("the launch is not cooperative", site);
  Meeting* meetings[] = {&now.warp->meeting, &now.block->meeting, &now.meeting};
  void* turn = &meetings[int(scope)]->turns[now.thread->barriers[int(scope)]++ % 2];
  if (__tsan_release) __tsan_release(turn);
  pause(Stop(scope), site);
  if (__tsan_acquire) __tsan_acquire(turn);
}

Registers collective(Operation operation, Registers given, CallSite site) {
  Registers& own = now.warp->registers[now.thread->index % kLanes];
  own = given;
  now.thread->operation = operation;
  pause(Stop::operation, site);
  return own;
}

void access(const void* address, int bytes, bool write, CallSite site) {
  if (uintptr_t(address) % bytes != 0) fail("a misaligned access", site);
  if (!now.launch.counting) return;
  now.warp->traffic.record(
      {now.thread->index % kLanes, uintptr_t(address), bytes, is_shared(address), write}, site);
}

void start_copy(Copy copy) {
  Thread& thread = *now.thread;
  if (thread.started - thread.finished == kMostCopies) fail("too many copies under way", {});
  thread.groups[thread.started % kMostCopies] = thread.committed;
  thread.copies[thread.started++ % kMostCopies] = copy;
}

void commit_copies() { ++now.thread->committed; }

Copy finished_copy(int pending) {
  Thread& thread = *now.thread;
  const int next = thread.finished % kMostCopies;
  if (thread.finished == thread.started || thread.groups[next] >= thread.committed - pending)
    return {};
  ++thread.finished;
  return thread.copies[next];
}

}  // namespace emulator
