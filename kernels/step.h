// One step on plain memory: the fused reduce-and-copy under the slots and mapped wires.
#pragma once
#include "number.h"

struct Step {
  u8* const* operands;  // sources, then targets
  u32 sources, targets;
  u32 skew;  // has at least the low four bits that any operand has
};

// The threads that share a step, and this thread's place among them.
struct Crew { u32 member, size; };

// How a round's warps are divided among its steps. The host has done the divisions.
struct Crews {
  u32 count, warps, reciprocal;

  DEVICE Crews of(u32 word) { return {word & 0xff, word >> 8 & 0xff, word >> 16}; }

  // The crew of `thread`, which has none if that is `count` or more.
  METHOD u32 assign(u32 thread, Crew& crew) const {
    u32 index = thread / 32 * reciprocal >> 15;
    crew = {thread - index * warps * 32, warps * 32};
    return index;
  }
};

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

  template <class N> static constexpr u32 kElements = Depth * sizeof(T) / sizeof(typename N::Bits);

  // Past the end it reads its first item again, which is cheaper than a branch.
  METHOD void read(const u8* from, u32 first, u32 end, Crew crew) {
    u32 at = first;
    UNROLLED for (u32 i = 0; i < Depth; i++, at += crew.size * sizeof(T)) item[i] = load<T>(from + (at < end ? at : first));
  }

  METHOD void write(const Step& step, u32 first, u32 end, Crew crew) const {
    ROLLED for (u32 target = 0; target < step.targets; target++) {
      u8* to = step.operands[step.sources + target];
      u32 at = first;
      UNROLLED for (u32 i = 0; i < Depth; i++, at += crew.size * sizeof(T))
        if (at < end) store(to + at, item[i]);
    }
  }

  template <class N> METHOD typename N::Wide element(u32 index) const {
    if constexpr (sizeof(T) == sizeof(Pack)) return extract<N>(item[index / (kElements<N> / Depth)].word, index % (kElements<N> / Depth));
    else return N::widen(item[index]);
  }

  template <class N> METHOD void set(u32 index, typename N::Wide value) {
    if constexpr (sizeof(T) == sizeof(Pack)) insert<N>(item[index / (kElements<N> / Depth)].word, index % (kElements<N> / Depth), value);
    else item[index] = N::narrow(value);
  }
};

#define FOR_PASSES(at) ROLLED for (u32 at = start + crew.member * sizeof(T); at < end; at += Depth * crew.size * sizeof(T))

template <class T, u32 Depth> DEVICE void copy_span(const Step& step, u32 start, u32 end, Crew crew) {
  FOR_PASSES(at) {
    Batch<T, Depth> batch;
    batch.read(step.operands[0], at, end, crew);
    batch.write(step, at, end, crew);
  }
}

template <class N, class Items, u32 Count>
DEVICE void write_sums(const Step& step, const Arithmetic& how, typename N::Wide (&sums)[Count], u32 at, u32 end, Crew crew) {
  average<N>(sums, how);
  Items result = {};
  UNROLLED for (u32 i = 0; i < Count; i++) result.template set<N>(i, sums[i]);
  result.write(step, at, end, crew);
}

// Any operator. Each source is loaded while the one before it is folded in.
template <class N, class T, u32 Depth>
DEVICE void reduce_span(const Step& step, const Arithmetic& how, u32 start, u32 end, Crew crew) {
  using Items = Batch<T, Depth>;
  FOR_PASSES(at) {
    typename N::Wide sums[Items::template kElements<N>];
    Items current, next;
    current.read(step.operands[0], at, end, crew);
    next.read(step.operands[step.sources > 1], at, end, crew);
    begin<N>(sums, current);
    ROLLED for (u32 source = 2; source <= step.sources; source++) {
      current = next;
      if (source < step.sources) next.read(step.operands[source], at, end, crew);
      fold<N>(sums, current, how);
    }
    write_sums<N, Items>(step, how, sums, at, end, crew);
  }
}

// The sums of training. Sources are loaded two at a time, to keep `2 * Depth` loads in flight.
template <class N, class T, u32 Depth>
DEVICE void sum_span(const Step& step, const Arithmetic& how, u32 start, u32 end, Crew crew) {
  using Items = Batch<T, Depth>;
  FOR_PASSES(at) {
    float sums[Items::template kElements<N>];
    // Adding to minus zero changes no value.
    UNROLLED for (float& sum : sums) sum = -0.0f;
    ROLLED for (u32 source = 0; source < step.sources; source += 2) {
      Items even, odd;
      even.read(step.operands[source], at, end, crew);
      odd.read(step.operands[lesser(source + 1, step.sources - 1)], at, end, crew);
      fold<N>(sums, even, {how.type, kSum, 0});
      if (source + 1 < step.sources) fold<N>(sums, odd, {how.type, kSum, 0});
    }
    write_sums<N, Items>(step, how, sums, at, end, crew);
  }
}

// Copies in the widest accesses that all addresses allow.
DEVICE void copy(const Step& step, u32 bytes, Crew crew) {
  u32 done = 0;
  if (step.skew % 16 == 0) copy_span<Pack, 8>(step, 0, done = bytes & ~15u, crew);
  else if (step.skew % 4 == 0) copy_span<u32, 16>(step, 0, done = bytes & ~3u, crew);
  else if (step.skew % 2 == 0) copy_span<u16, 16>(step, 0, done = bytes & ~1u, crew);
  if (done < bytes) copy_span<u8, 8>(step, done, bytes, crew);
}

// Reduces in packs as far as the addresses allow, and the rest in single elements.
template <class N> DEVICE void reduce(const Step& step, const Arithmetic& how, u32 bytes, Crew crew) {
  using Bits = typename N::Bits;
  u32 packed = step.skew % 16 == 0 ? bytes & ~15u : 0;
  if constexpr (!N::kInteger && (sizeof(Bits) == 2 || sizeof(Bits) == 4)) {
    if (how.op == kSum) {
      if (packed) sum_span<N, Pack, 4>(step, how, 0, packed, crew);
      if (packed < bytes) sum_span<N, Bits, 8>(step, how, packed, bytes, crew);
      return;
    }
  }
  if (packed) reduce_span<N, Pack, sizeof(Bits) < 4 ? 1 : 2>(step, how, 0, packed, crew);
  if (packed < bytes) reduce_span<N, Bits, 1>(step, how, packed, bytes, crew);
}

// Multiplies the one source by `scalar`.
template <class N> DEVICE void scale(const Step& step, u64 scalar, u32 end, Crew crew) {
  using T = typename N::Bits;
  constexpr u32 Depth = 2, start = 0;
  FOR_PASSES(at) {
    Batch<T, Depth> batch;
    batch.read(step.operands[0], at, end, crew);
    UNROLLED for (u32 i = 0; i < Depth; i++) batch.template set<N>(i, batch.template element<N>(i) * N::widen((T)scalar));
    batch.write(step, at, end, crew);
  }
}
