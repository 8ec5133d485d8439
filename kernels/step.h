// One step on plain memory: the fused reduce-and-copy under the slots and mapped wires.
#pragma once
#include "average.h"
#include "pack.h"

struct Step {
  u8 *const *source, *const *target;
  u32 sources, targets;
  bool skewed;  // false only if every address is a multiple of `kSectorBytes`
};

// The threads that share a step, and this thread's place among them.
struct WarpGroup { u32 member, size; };

// How a round's warps are divided among its steps. The host has done the divisions.
struct WarpGroups {
  u32 count, warps, reciprocal;

  DEVICE WarpGroups of(u32 word) { return {word & 0xff, word >> 8 & 0xff, word >> 16}; }

  // The group of `thread`, which has none if that is `count` or more.
  METHOD u32 assign(u32 thread, WarpGroup& group) const {
    u32 index = thread / 32 * reciprocal >> 15;
    group = {thread - index * warps * 32, warps * 32};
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
// Only if it `Skews` may packs be misaligned, which takes more registers.
template <class T, u32 Depth, bool Skews = false> struct Batch {
  T item[Depth];

  template <class N> static constexpr u32 kElements = Depth * sizeof(T) / sizeof(typename N::Bits);

  // It reads nothing twice: over PCIe, reads of one address wait for each other.
  METHOD void read(const u8* from, u32 first, u32 end, WarpGroup group) {
    u32 skew = Skews ? ((u32)(u64)from + first) % 16 : 0;
    if constexpr (Skews)
      if (skew) {
        // These go through the cache, and past the end repeat the first, which is cheaper than a branch.
        u32 at[Depth];
        UNROLLED for (u32 i = 0, next = first; i < Depth; i++, next += group.size * sizeof(T)) at[i] = next < end ? next : first;
        return load_skewed(item, from - skew, at, skew);
      }
    UNROLLED for (u32 i = 0, at = first; i < Depth; i++, at += group.size * sizeof(T))
      item[i] = i == 0 || at < end ? load<T>(from + at) : T();
  }

  METHOD void write(const Step& step, u32 first, u32 end, WarpGroup group) const {
    ROLLED for (u32 target = 0; target < step.targets; target++) {
      u8* to = step.target[target];
      bool skewed = Skews && ((u32)(u64)to + first) % 16;
      UNROLLED for (u32 i = 0, at = first; i < Depth; i++, at += group.size * sizeof(T))
        if (at < end && !skewed) store(to + at, item[i]);
      if constexpr (Skews)
        if (skewed) UNROLLED for (u32 i = 0, at = first; i < Depth; i++, at += group.size * sizeof(T))
          if (at < end) store_skewed(to + at, item[i]);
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

#define FOR_PASSES(at) ROLLED for (u32 at = start + group.member * sizeof(T); at < end; at += Depth * group.size * sizeof(T))

template <class T, u32 Depth, bool Skews = false> DEVICE void copy_span(const Step& step, u32 start, u32 end, WarpGroup group) {
  FOR_PASSES(at) {
    Batch<T, Depth, Skews> batch;
    batch.read(step.source[0], at, end, group);
    batch.write(step, at, end, group);
  }
}

template <class N, class Items, u32 Count>
DEVICE void write_sums(const Step& step, const typename N::Wide (&sums)[Count], u32 at, u32 end, WarpGroup group) {
  Items result = {};
  UNROLLED for (u32 i = 0; i < Count; i++) result.template set<N>(i, sums[i]);
  result.write(step, at, end, group);
}

// Any operator. Each source is loaded while the one before it is folded in.
template <class N, class T, u32 Depth, bool Skews = false>
DEVICE void reduce_span(const Step& step, const Arithmetic& how, u32 start, u32 end, WarpGroup group) {
  using Items = Batch<T, Depth, Skews>;
  FOR_PASSES(at) {
    auto total = Total<N, Items::template kElements<N>>::empty();
    Items current, next = {};
    ROLLED for (u32 source = 0; source <= step.sources; source++) {
      current = next;
      if (source < step.sources) next.read(step.source[source], at, end, group);
      if (source > 0) total.add(current, source - 1, how);
    }
    total.finish(how);
    write_sums<N, Items>(step, total.sums, at, end, group);
  }
}

// The sums of training. `Width` sources are loaded at once, so that their latencies overlap.
// A thread stops at an average that may have overflowed. It returns the `start` of what it has left undone.
template <class N, u32 Width, u32 Depth, bool Skews = false>
DEVICE u32 sum_span(const Step& step, const Arithmetic& how, u32 start, u32 end, WarpGroup group) {
  using T = Pack;
  using Items = Batch<T, Depth, Skews>;
  constexpr u32 kMinusZeros = sizeof(typename N::Bits) == 4 ? 0x80000000 : 0x80008000;
  FOR_PASSES(at) {
    float sums[Items::template kElements<N>];
    // Adding to minus zero changes no value.
    UNROLLED for (float& sum : sums) sum = -0.0f;
    ROLLED for (u32 first = 0; first < step.sources; first += Width) {
      // A missing source is minus zero too. If its addition were skipped with its load, NVIDIA's assembler would
      // put the two together, and each load would wait for the one before it.
      Items items[Width];
      UNROLLED for (u32 i = 0; i < Width; i++) {
        UNROLLED for (T& pack : items[i].item) pack = {{kMinusZeros, kMinusZeros, kMinusZeros, kMinusZeros}};
        if (i == 0 || first + i < step.sources) items[i].read(step.source[first + i], at, end, group);
      }
      UNROLLED for (const Items& each : items) fold<N>(sums, each, {how.type, kSum, 0});
    }
    if (needs_care<N>(sums, how)) return at - group.member * sizeof(T);
    average<N>(sums, how);
    write_sums<N, Items>(step, sums, at, end, group);
  }
  return end;
}

// The bytes of a step that go in packs. They start where the first target has a sector, since writing part of one
// costs a read. Skewed loads reach up to 15 bytes further each way, which must still be the step's.
struct Body {
  u32 start, end;

  DEVICE Body of(const Step& step, u32 bytes) {
    if (!step.skewed) return {0, bytes & ~15u};
    u32 start = 16 + (0u - 16 - (u32)(u64)step.target[0]) % kSectorBytes;
    return bytes < start + 16 ? Body{0, 0} : Body{start, start + ((bytes - start - 16) & ~15u)};
  }
};

// Runs `work` on the bytes before the body and on those after it: fewer than 64 each. In a short step that takes
// as long as the body, so a large group gives its last two warps to it, and they leave the body to the others.
#define FOR_EDGES(body, group, work)                                                    \
  if (body.start > 0 || body.end < bytes) {                                             \
    u32 spared = group.size >= 128 && bytes <= 48 << 10 ? 64 : 0;                       \
    ROLLED for (u32 side = 0; side < 2; side++) {                                       \
      u32 start = side ? body.end : 0, end = side ? bytes : body.start;                 \
      WarpGroup edge = {(group.size - 1 - group.member) ^ side * spared / 2, group.size}; \
      work;                                                                             \
    }                                                                                   \
    if (group.member >= (group.size -= spared)) body.end = body.start;                  \
  }

// Targets that lie alike within a pack are served together. A copy leaves its source as it was, even in place.
DEVICE void copy(Step step, u32 bytes, WarpGroup whole) {
  ROLLED for (u32 left = step.targets; left > 0; left -= step.targets, step.target += step.targets) {
    step.targets = step.skewed ? 1 : left;
    while (step.targets < left && ((u64)step.target[step.targets] - (u64)step.target[0]) % 16 == 0) step.targets++;
    Body body = Body::of(step, bytes);
    WarpGroup group = whole;
    FOR_EDGES(body, group, (copy_span<u8, 2>(step, start, end, edge)))
    if (step.skewed) copy_span<Pack, 4, true>(step, body.start, body.end, group);
    else copy_span<Pack, 8>(step, 0, body.end, group);
  }
}

template <class N> DEVICE void reduce(const Step& step, const Arithmetic& how, u32 bytes, WarpGroup group) {
  using Bits = typename N::Bits;
  Body body = Body::of(step, bytes);
  FOR_EDGES(body, group, (reduce_span<N, Bits, 1>(step, how, start, end, edge)))
  if constexpr (!N::kInteger && (sizeof(Bits) == 2 || sizeof(Bits) == 4)) {
    // Eight loads are in flight in any case. Wide passes keep all threads busy in a short step, and a long one is faster
    // in deep passes. The sums of 16-bit floats take too many registers for the deepest.
    bool is_long = bytes >= 4 * sizeof(Pack) * kThreads;
    if (how.op == kSum && !how.shifts)
      body.start = step.skewed ? sum_span<N, 2, sizeof(Bits) == 4 ? 3 : 2, true>(step, how, body.start, body.end, group)
                   : step.sources <= 2 || (is_long && sizeof(Bits) == 4) ? sum_span<N, 2, 4>(step, how, 0, body.end, group)
                   : step.sources <= 4 || is_long                        ? sum_span<N, 4, 2>(step, how, 0, body.end, group)
                                                                         : sum_span<N, 8, 1>(step, how, 0, body.end, group);
  }
  reduce_span<N, Pack, sizeof(Bits) < 4 ? 1 : 2, true>(step, how, body.start, body.end, group);
}

// Multiplies the one source by `scalar`.
template <class N> DEVICE void scale(const Step& step, u64 scalar, u32 end, WarpGroup group) {
  using T = typename N::Bits;
  constexpr u32 Depth = 2, start = 0;
  FOR_PASSES(at) {
    Batch<T, Depth> batch;
    batch.read(step.source[0], at, end, group);
    UNROLLED for (u32 i = 0; i < Depth; i++) batch.template set<N>(i, batch.template element<N>(i) * N::widen((T)scalar));
    batch.write(step, at, end, group);
  }
}
