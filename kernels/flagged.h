// One step on the flagged wire. A line is two 8-byte words, each 4 bytes of data under a flag; a word is
// stored at once, so data that shows its flag needs no fence.
#pragma once
#include "link.h"
#include "step.h"

// What a flagged step needs to know of the round's links, by base.
struct Flags {
  const Caller& caller;
  const Link* links;

  METHOD const Link& link(u32 base) const { return links[(base - kFirstLinkBase) / 2]; }
};

// Up to 8 bytes of a buffer, at any address.
DEVICE u64 load_bytes(const u8* at, u32 bytes) {
  if (bytes >= 8 && (u64)at % 4 == 0) return (u64)load<u32>(at + 4) << 32 | load<u32>(at);
  u64 word = 0;
  UNROLLED for (u32 i = 0; i < 8; i++) word |= i < bytes ? (u64)at[i] << 8 * i : 0;
  return word;
}

DEVICE void store_bytes(u8* at, u32 bytes, u64 word) {
  if (bytes >= 8 && (u64)at % 8 == 0) return store(at, word);
  ROLLED for (u32 i = 0; i < lesser(bytes, 8u); i++) at[i] = word >> 8 * i;
}

// The sums of one line, whatever its type. With this the polling code stands once, not once per type.
struct LineSums {
  u32 raw[8];

  template <class N> using Sums = typename N::Wide[8 / sizeof(typename N::Bits)];

  template <class N> METHOD void get(Sums<N>& sums) const {
    if constexpr (sizeof sums[0] == 8) sums[0] = bit_cast<typename N::Wide>((u64)raw[1] << 32 | raw[0]);
    else UNROLLED for (u32 i = 0; i < sizeof sums / 4; i++) sums[i] = bit_cast<typename N::Wide>(raw[i]);
  }

  template <class N> METHOD void set(const Sums<N>& sums) {
    if constexpr (sizeof sums[0] == 8) raw[0] = (u32)bit_cast<u64>(sums[0]), raw[1] = bit_cast<u64>(sums[0]) >> 32;
    else UNROLLED for (u32 i = 0; i < sizeof sums / 4; i++) raw[i] = bit_cast<u32>(sums[i]);
  }

  template <class N> METHOD void add(u64 data, bool first, const Arithmetic& how) {
    u32 words[2] = {(u32)data, (u32)(data >> 32)};
    Sums<N> sums, next;
    UNROLLED for (u32 i = 0; i < sizeof next / sizeof *next; i++) next[i] = extract<N>(words, i);
    if (first) return set<N>(next);
    get<N>(sums);
    fold<N>(sums, next, how);
    set<N>(sums);
  }

  template <class N> METHOD u64 result(const Arithmetic& how) const {
    u32 words[2] = {};
    Sums<N> sums;
    get<N>(sums);
    finish<N>(sums, how);
    UNROLLED for (u32 i = 0; i < sizeof sums / sizeof *sums; i++) insert<N>(words, i, sums[i]);
    return (u64)words[1] << 32 | words[0];
  }
};

constexpr u32 kPolled = 8;

// Waits for line `at / 8` of up to `kPolled` sources together, so that their latencies overlap.
DEVICE bool poll_lines(const Step& step, const Flags& flags, u32 first, u32 at, u64 (&data)[kPolled]) {
  for (Patience patience(flags.caller);;) {
    Pair line[kPolled] = {};
    UNROLLED for (u32 i = 0; i < kPolled; i++) {
      if (first + i >= step.sources) break;
      if (step.base(first + i) >= kFirstLinkBase) line[i] = load_pair((u64*)(step.address(first + i) + 2 * at));
    }
    u32 late = 0;
    UNROLLED for (u32 i = 0; i < kPolled; i++) {
      if (first + i >= step.sources) break;
      u32 base = step.base(first + i);
      if (base < kFirstLinkBase) continue;
      u32 wanted = flag(flags.link(base).received);
      if (line[i].first >> 32 != wanted || line[i].second >> 32 != wanted) late = base;
      data[i] = line[i].second << 32 | (u32)line[i].first;
    }
    if (!late) return true;
    if (!patience.lasts(flags.link(late).peer)) return false;
  }
}

// Returns false if the call has failed; it then sends nothing that it could not compute.
DEVICE bool run_flagged(const Step& step, const Arithmetic& how, u32 bytes, Crew crew, const Flags& flags) {
  bool copies = only_copies(step, how);
  ROLLED for (u32 at = crew.member * 8; at < bytes; at += crew.size * 8) {
    LineSums sums = {};
    u64 data[kPolled] = {}, word = 0;
    ROLLED for (u32 source = 0; source < step.sources; source++) {
      bool local = step.base(source) < kFirstLinkBase;
      if (local) word = load_bytes(step.address(source) + at, bytes - at);
      if (source % kPolled == 0 && !(local && copies) && !poll_lines(step, flags, source, at, data)) return false;
      if (!local) word = data[0];
      if (copies) break;
      FOR_NUMBER(how.type, sums.add<N>(word, source == 0, how))
      // Registers cannot be indexed, so the next source moves to the front.
      UNROLLED for (u32 i = 1; i < kPolled; i++) data[i - 1] = data[i];
    }
    if (!copies) FOR_NUMBER(how.type, word = sums.result<N>(how))
    ROLLED for (u32 target = step.sources; target < step.sources + step.targets; target++) {
      u32 base = step.base(target);
      if (base < kFirstLinkBase) {
        store_bytes(step.address(target) + at, bytes - at, word);
      } else {
        // The round's header has gone ahead, so this is the last message sent.
        u64 above = (u64)flag(flags.link(base).sent - 1) << 32;
        store_pair((u64*)(step.address(target) + 2 * at), {above | (u32)word, above | word >> 32});
      }
    }
  }
  return true;
}
