// The few primitives on which the kernels stand. No vendor header is needed.
//
//   DEVICE, METHOD, KERNEL, SHARED   qualifiers: of functions, members, entry points, a block's memory
//   thread_index, block_index   one dimension each
//   block_barrier               also orders memory within the block
//   relax                       the body of every spin
//   kSpinsPerLook               about half a millisecond of spinning
//   load_relaxed, load_acquire, store_relaxed, load_pair, store_pair, store_register
//                               single 8-byte accesses at system scope (4 bytes for a register)
//   fence_release, fence_full   at system scope; fence_device is a release at device scope
//   add_device, swap_device     read-modify-writes, only ever on the device's own memory
//   load_pack, store_pack       16 bytes of plain data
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
