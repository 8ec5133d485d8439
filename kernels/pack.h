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

// Each pack starts `skew` bytes after an aligned address, and is cut from the two aligned packs there.
template <u32 Count> DEVICE void load_skewed(Pack (&packs)[Count], const u8* from, const u32 (&at)[Count], u32 skew) {
  UNROLLED for (u32 i = 0; i < Count; i++) packs[i] = splice(load_shared_pack(from + at[i]), load_shared_pack(from + at[i] + 16), skew);
}

OUTLINED void store_skewed(u8* at, u32 first, u32 second, u32 third, u32 fourth) {
  u32 words[] = {first, second, third, fourth};
  if ((u64)at % 4 == 0) {
    UNROLLED for (u32 i = 0; i < 4; i++) ((u32*)at)[i] = words[i];
  } else if ((u64)at % 2 == 0) {
    *(u16*)at = first, *(u16*)(at + 14) = fourth >> 16;
    UNROLLED for (u32 i = 0; i < 3; i++) ((u32*)(at + 2))[i] = words[i] >> 16 | words[i + 1] << 16;
  } else {
    UNROLLED for (u32 i = 0; i < 16; i++) at[i] = words[i / 4] >> i % 4 * 8;
  }
}

DEVICE void store_skewed(u8* at, Pack pack) { store_skewed(at, pack.word[0], pack.word[1], pack.word[2], pack.word[3]); }
