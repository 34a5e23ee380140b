// A context switch that saves only what the calling convention asks. ucontext also saves the signal
// mask, with a system call that would take most of the emulator's time.
#pragma once

#include <cstdint>

// Saves the running stack in *from, and continues on `to`.
extern "C" void emulator_switch(void** from, void* to);

#if defined(__x86_64__)
asm(R"(
  .text
  .globl emulator_switch
emulator_switch:
  .irp name, rbx, rbp, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbp, rbx
  pop %\name
  .endr
  ret
)");
constexpr int kFrameWords = 8, kReturnWord = 6;
#elif defined(__aarch64__)
asm(R"(
  .text
  .globl emulator_switch
emulator_switch:
  .irp pair, "d8, d9", "d10, d11", "d12, d13", "d14, d15", "x19, x20", "x21, x22", "x23, x24", "x25, x26", "x27, x28", "x29, x30"
  stp \pair, [sp, -16]!
  .endr
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  .irp pair, "x29, x30", "x27, x28", "x25, x26", "x23, x24", "x21, x22", "x19, x20", "d14, d15", "d12, d13", "d10, d11", "d8, d9"
  ldp \pair, [sp], 16
  .endr
  ret
)");
constexpr int kFrameWords = 20, kReturnWord = 1;
#endif

// A stack that calls `entry` when first switched to. `top` is aligned to 16 bytes.
inline void* prepare_stack(char* top, void (*entry)()) {
  uintptr_t* frame = reinterpret_cast<uintptr_t*>(top) - kFrameWords;
  frame[kReturnWord] = reinterpret_cast<uintptr_t>(entry);
  return frame;
}
