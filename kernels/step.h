// One step on plain memory: the fused reduce-and-copy under the slots and mapped wires.
#pragma once
#include "number.h"

// Where a kind of operand starts in the current slice, and how far apart its indices lie.
struct alignas(16) Base {
  u8* start;
  u64 stride;
};

struct Step {
  const Base* bases;
  const u32* operands;  // sources, then targets
  u32 sources, targets;

  METHOD u32 base(u32 operand) const { return operands[operand] & 0xffff; }

  METHOD u8* address(u32 operand) const {
    Base from = bases[base(operand)];
    return from.start + (operands[operand] >> 16) * from.stride;
  }
};

// The threads that share a step, and this thread's place among them.
struct Crew { u32 member, size; };

template <class T> DEVICE T load(const u8* at) {
  if constexpr (sizeof(T) == sizeof(Pack)) return load_pack(at);
  else return *(const T*)at;
}

template <class T> DEVICE void store(u8* at, T value) {
  if constexpr (sizeof(T) == sizeof(Pack)) store_pack(at, value);
  else *(T*)at = value;
}

// A thread's `Depth` accesses of type T in one pass. Its neighbours' accesses lie next to each of them.
template <class T, u32 Depth> struct Batch {
  T item[Depth];

  METHOD void read(const u8* from, u32 at, u32 end, Crew crew) {
    UNROLLED for (u32 i = 0; i < Depth; i++, at += crew.size * sizeof(T)) item[i] = at < end ? load<T>(from + at) : T{};
  }

  METHOD void write(const Step& step, u32 first, u32 end, Crew crew) const {
    ROLLED for (u32 target = 0; target < step.targets; target++) {
      u8* to = step.address(step.sources + target);
      u32 at = first;
      UNROLLED for (u32 i = 0; i < Depth; i++, at += crew.size * sizeof(T))
        if (at < end) store(to + at, item[i]);
    }
  }
};

template <class T, u32 Depth> DEVICE void copy_span(const Step& step, u32 begin, u32 end, Crew crew) {
  const u8* from = step.address(0);
  ROLLED for (u32 at = begin + crew.member * sizeof(T); at < end; at += Depth * crew.size * sizeof(T)) {
    Batch<T, Depth> batch;
    batch.read(from, at, end, crew);
    batch.write(step, at, end, crew);
  }
}

// `Fan` sources are loaded at a time, to keep `Fan * Depth` loads in flight, and folded in order.
template <class N, class T, u32 Depth, u32 Fan>
DEVICE void reduce_span(const Step& step, const Arithmetic& how, u32 begin, u32 end, Crew crew) {
  constexpr u32 kPerItem = sizeof(T) / sizeof(typename N::Bits), kCount = Depth * kPerItem;
  ROLLED for (u32 at = begin + crew.member * sizeof(T); at < end; at += Depth * crew.size * sizeof(T)) {
    typename N::Wide sums[kCount] = {};
    ROLLED for (u32 first = 0; first < step.sources; first += Fan) {
      Batch<T, Depth> batches[Fan] = {};
      UNROLLED for (u32 i = 0; i < Fan; i++)
        if (first + i < step.sources) batches[i].read(step.address(first + i), at, end, crew);
      UNROLLED for (u32 i = 0; i < Fan; i++) {
        if (first + i >= step.sources) break;
        typename N::Wide next[kCount];
        UNROLLED for (u32 k = 0; k < kCount; k++) {
          if constexpr (kPerItem == 1) next[k] = N::widen(batches[i].item[k]);
          else next[k] = extract<N>(batches[i].item[k / kPerItem].word, k % kPerItem);
        }
        if (i > 0 || first > 0) fold<N>(sums, next, how);
        else UNROLLED for (u32 k = 0; k < kCount; k++) sums[k] = next[k];
      }
    }
    if constexpr (kPerItem == 1 || !N::kInteger) finish<N>(sums, how);
    Batch<T, Depth> result = {};
    UNROLLED for (u32 k = 0; k < kCount; k++) {
      if constexpr (kPerItem == 1) result.item[k] = N::narrow(sums[k]);
      else insert<N>(result.item[k / kPerItem].word, k % kPerItem, sums[k]);
    }
    result.write(step, at, end, crew);
  }
}

// The low bits that any operand's address has set.
DEVICE u32 misalignment(const Step& step) {
  u32 bits = 0;
  ROLLED for (u32 i = 0; i < step.sources + step.targets; i++) bits |= (u32)(u64)step.address(i);
  return bits % sizeof(Pack);
}

// Copies in the widest accesses that all addresses allow.
DEVICE void copy(const Step& step, u32 bytes, Crew crew) {
  u32 skew = misalignment(step), done = 0;
  if (skew == 0) copy_span<Pack, 8>(step, 0, done = bytes & ~15u, crew);
  else if (skew % 4 == 0) copy_span<u32, 16>(step, 0, done = bytes & ~3u, crew);
  else if (skew % 2 == 0) copy_span<u16, 16>(step, 0, done = bytes & ~1u, crew);
  if (done < bytes) copy_span<u8, 8>(step, done, bytes, crew);
}

// Reduces in packs as far as the addresses allow, and the rest in single elements. An integer division is
// long code, so it stands only in the latter.
template <class N> DEVICE void reduce(const Step& step, const Arithmetic& how, u32 bytes, Crew crew) {
  using Bits = typename N::Bits;
  bool packs = misalignment(step) == 0 && !(N::kInteger && (how.divisor || how.scales));
  u32 packed = packs ? bytes & ~15u : 0;
  if (packed) reduce_span<N, Pack, lesser<u32>(sizeof(Bits), 4), sizeof(Bits) == 1 ? 2 : 4>(step, how, 0, packed, crew);
  if (packed < bytes) reduce_span<N, Bits, sizeof(Bits) == 4 && !N::kInteger ? 8 : 4, 2>(step, how, packed, bytes, crew);
}

DEVICE bool only_copies(const Step& step, const Arithmetic& how) { return step.sources == 1 && !how.scales && how.divisor <= 1; }

DEVICE void run_plain(const Step& step, const Arithmetic& how, u32 bytes, Crew crew) {
  if (only_copies(step, how)) return copy(step, bytes, crew);
  FOR_NUMBER(how.type, reduce<N>(step, how, bytes, crew))
}
