// The switch pushes the registers that a callee must preserve, swaps stacks, and pops them again.
#include "fiber.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#if __has_include(<valgrind/memcheck.h>)
#include <valgrind/memcheck.h>
#endif

#include "runtime.h"

// clang-format off
#if defined(__x86_64__)
// Six registers, the return address, and a word for the alignment that a function expects.
constexpr size_t kFrameWords = 8, kReturnWord = 6;
#define SWITCH                                                                                \
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"                      \
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"                                                      \
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n"
#elif defined(__aarch64__)
// x19 to x30, then d8 to d15.
constexpr size_t kFrameWords = 20, kReturnWord = 11;
#define EACH_PAIR(op)                                                                         \
    op " x19, x20, [sp]\n" op " x21, x22, [sp, 16]\n" op " x23, x24, [sp, 32]\n"              \
    op " x25, x26, [sp, 48]\n" op " x27, x28, [sp, 64]\n" op " x29, x30, [sp, 80]\n"          \
    op " d8, d9, [sp, 96]\n" op " d10, d11, [sp, 112]\n" op " d12, d13, [sp, 128]\n"          \
    op " d14, d15, [sp, 144]\n"
#define SWITCH                                                                                \
    "sub sp, sp, 160\n" EACH_PAIR("stp") "mov x2, sp\n str x2, [x0]\n mov sp, x1\n"           \
    EACH_PAIR("ldp") "add sp, sp, 160\n ret\n"
#else
#error "the stand-in runtime needs x86-64 or AArch64"
#endif

asm(".pushsection .text\n.balign 16\n.globl stand_in_switch\n.hidden stand_in_switch\n"
    "stand_in_switch:\n" SWITCH ".popsection\n");
// clang-format on

namespace stand_in {

Stack::Stack() {
  constexpr size_t kSize = 256 << 10;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
  char* bottom = static_cast<char*>(mmap(nullptr, kSize, PROT_READ | PROT_WRITE, flags, -1, 0));
  if (bottom == MAP_FAILED || mprotect(bottom, sysconf(_SC_PAGESIZE), PROT_NONE) != 0)
    fatal("cannot map a stack for a kernel's thread");
  top = bottom + kSize;
#ifdef VALGRIND_STACK_REGISTER
  (void)VALGRIND_STACK_REGISTER(bottom, top);
#endif
}

void* Stack::start(void (*entry)()) {
  void** frame = reinterpret_cast<void**>(top) - kFrameWords;
#ifdef VALGRIND_MAKE_MEM_UNDEFINED
  (void)VALGRIND_MAKE_MEM_UNDEFINED(frame, kFrameWords * sizeof *frame);
#endif
  std::fill_n(frame, kFrameWords, nullptr);
  frame[kReturnWord] = reinterpret_cast<void*>(entry);
  return frame;
}

}  // namespace stand_in
