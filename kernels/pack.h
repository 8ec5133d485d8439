// Packs at any address. Memory moves fast only in aligned packs, and users' buffers need not be aligned.
#pragma once
#include "platform.h"

// The least that a GPU's cache writes to memory.
constexpr u32 kSectorBytes = 32;

// By value, or clang would choose between addresses, and put the words in memory.
DEVICE u32 pick(bool first, u32 a, u32 b) { return first ? a : b; }

// The 16 bytes that start `skew` bytes into `low`, and go on in `high`.
DEVICE Pack splice(Pack low, Pack high, u32 skew) {
  u32 words[8];
  UNROLLED for (u32 i = 0; i < 4; i++) words[i] = low.word[i], words[4 + i] = high.word[i];
  // Registers cannot be indexed, so the words move down in two stages.
  UNROLLED for (u32 i = 0; i < 6; i++) words[i] = pick(skew & 8, words[i + 2], words[i]);
  UNROLLED for (u32 i = 0; i < 5; i++) words[i] = pick(skew & 4, words[i + 1], words[i]);
  UNROLLED for (u32 i = 0; i < 4; i++) low.word[i] = ((u64)words[i + 1] << 32 | words[i]) >> skew % 4 * 8;
  return low;
}

// The offsets differ by whole packs. A skewed pack is cut from the two aligned ones around it.
template <u32 Count> DEVICE void load_packs(Pack (&packs)[Count], const u8* from, const u32 (&at)[Count]) {
  u32 skew = ((u32)(u64)from + at[0]) % 16;
  if (skew == 0) {
    UNROLLED for (u32 i = 0; i < Count; i++) packs[i] = load_pack(from + at[i]);
    return;
  }
  UNROLLED for (u32 i = 0; i < Count; i++) {
    const u8* low = from - skew + at[i];
    packs[i] = splice(load_shared_pack(low), load_shared_pack(low + 16), skew);
  }
}

OUTLINED void store_skewed(u8* at, u32 first, u32 second, u32 third, u32 fourth) {
  ROLLED for (u32 i = 0; i < 4; i++, at += 4, first = second, second = third, third = fourth) {
    if ((u64)at % 4 == 0) *(u32*)at = first;
    else if ((u64)at % 2 == 0) ((u16*)at)[0] = first, ((u16*)at)[1] = first >> 16;
    else UNROLLED for (u32 byte = 0; byte < 4; byte++) at[byte] = first >> 8 * byte;
  }
}

DEVICE void store_skewed(u8* at, Pack pack) { store_skewed(at, pack.word[0], pack.word[1], pack.word[2], pack.word[3]); }
