// The few primitives on which the kernels stand. No vendor header is needed.
//
//   DEVICE, METHOD, SHARED      qualifiers: of functions, members, a block's memory
//   KERNEL(threads)             an entry point for blocks of up to that size
//   thread_index, block_index   one dimension each
//   block_barrier               also orders memory within the block
//   relax                       the body of every spin
//   kThreads                    of a block of the collective kernel
//   kSpinsPerLook               about half a millisecond of spinning
//   load_relaxed, load_acquire, store_relaxed, load_pair, store_pair, store_register
//                               single 8-byte accesses at system scope (4 bytes for a register); a pair is two
//   poll_pair, acquire_polled   together an acquiring `load_pair`; the second is needed only once the flag is there
//   peek_pair                   a `load_pair` in one trip over a link
//   fence_release, fence_full   at system scope; fence_device is a release at device scope
//   add_device, swap_device     read-modify-writes, only ever on the device's own memory
//   load_pack, store_pack       16 aligned bytes of plain data
//   load_shared_pack            the same, where a neighbouring thread reads them too
//   from_half, to_half          IEEE binary16
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct Pack { u32 word[4]; };
struct Pair { u64 first, second; };

#if defined(CONVOKE_STAND_IN)
#include "stand_in_platform.h"
#elif defined(__AMDGCN__)
#include "platform/amd.h"
#else
#include "platform/nvidia.h"
#endif

// Long code that is seldom run. NVIDIA's driver compiles the kernels on a machine's first run, in a time that
// grows with their size, so there it stands once. On AMD a call would need a stack.
#if !defined(OUTLINED)
#define OUTLINED DEVICE
#endif

// Hides where a value came from. Without it clang merges the addresses of kernel arguments with others, and
// for NVIDIA must then copy all arguments to local memory. It also keeps what follows from a value from being worked out
// ahead of a loop, which would fill the registers. AMD needs only that, so its arguments stay scalar.
template <class T> DEVICE T opaque(T value) {
#if defined(__CUDA_ARCH__)
  if constexpr (sizeof(T) == 8) asm volatile("" : "+l"(value));
  else asm volatile("" : "+r"(value));
#elif defined(__AMDGCN__)
  if constexpr (sizeof(T) == 4) asm volatile("" : "+v"(value));
#endif
  return value;
}

// nvcc and clang unroll on request; a host compiler may ignore it.
#if defined(CONVOKE_STAND_IN)
#define UNROLLED
#define ROLLED
#else
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#endif

template <class To, class From> DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  union { From from; To to; } both{from};
  return both.to;
}

template <class T> DEVICE constexpr T lesser(T a, T b) { return a < b ? a : b; }
