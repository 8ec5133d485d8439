// `nanoseconds`: a clock that all blocks of a GPU share, and whose rate does not change with its load.
#pragma once
#include "platform.h"

#if defined(CONVOKE_STAND_IN)
using stand_in::nanoseconds;
#elif defined(__AMDGCN__)
// It counts at 25 MHz on gfx9 before gfx942, and at 100 MHz on all later cards.
#if defined(__gfx900__) || defined(__gfx906__) || defined(__gfx908__) || defined(__gfx90a__) || defined(__gfx9_generic__)
constexpr u64 kNanosecondsPerTick = 40;
#else
constexpr u64 kNanosecondsPerTick = 10;
#endif
#if defined(__GFX9__) || defined(__GFX10__)
DEVICE u64 nanoseconds() { return __builtin_amdgcn_s_memrealtime() * kNanosecondsPerTick; }
#else
constexpr u32 kGetRealTime = 0x83;
DEVICE u64 nanoseconds() { return __builtin_amdgcn_s_sendmsg_rtnl(kGetRealTime) * kNanosecondsPerTick; }
#endif
#else
// Before sm_90 it moves in steps of a microsecond.
DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}
#endif
