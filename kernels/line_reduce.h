// The reduction of a call on the flagged wire. Its terms are lines from all peers, and the rank's own input.
#pragma once
#include "average.h"
#include "line.h"

// Reads the lines of `Count` ranks from `first` on, all at once so that their latencies overlap. It reads none
// again once it has come, since that may cross the link.
template <u32 Count, u32 Room> DEVICE bool poll_sources(const Burst& burst, u32 first, u32 at, Eight own, Eight (&data)[Room]) {
  u32 me = burst.rank.rank, line = burst.line(at, false);
  u32 pending = ((~0u >> (32 - burst.rank.ranks)) ^ 1u << me) >> first & ((1u << Count) - 1);
  UNROLLED for (Eight& each : data) each = own;
  for (SpinWait wait(burst.caller);;) {
    Pair lines[Count] = {};
    me = opaque(me);  // or the addresses would be worked out ahead, and fill the registers
    UNROLLED for (u32 i = 0; i < Count; i++)
      if (pending >> i & 1) lines[i] = load_pair((const u64*)(burst.links[first + i - (first + i > me)].mine + line));
    UNROLLED for (u32 i = 0; i < Count; i++)
      if (!burst.stale(lines[i])) data[i] = Eight::of(lines[i]), pending ^= 1u << i;
    if (!pending) return true;
    if (wait.spins()) continue;
    u32 late = 0;
    while (!(pending >> late & 1)) late++;
    if (!wait.looks(first + late)) return false;
  }
}

template <class N> constexpr u32 kLineElements = 8 / sizeof(typename N::Bits);

template <class N> DEVICE Eight narrowed(const typename N::Wide (&sums)[kLineElements<N>]) {
  Eight result = {};
  UNROLLED for (u32 i = 0; i < kLineElements<N>; i++) insert<N>(result.word, i, sums[i]);
  return result;
}

// The sums of training, over as many ranks as a thread can hold a line of.
constexpr u32 kSummedRanks = 8;

template <class N, u32 Room> DEVICE Eight sum_of(const Eight (&data)[Room], u32 ranks) {
  float sums[kLineElements<N>];
  begin<N>(sums, data[0]);
  UNROLLED for (u32 i = 1; i < Room; i++) if (i < ranks) fold<N>(sums, data[i], {kF32, kSum, 0});
  return narrowed<N>(sums);
}

// Runs `body` with `N` naming one of the types of training.
#define FOR_SUMMED(type, body)                                \
  if (type == kF32) { using N = Native<u32, float>; body; }   \
  else if (type == kBf16) { using N = Brain; body; }          \
  else { using N = Half; body; }

// `result` starts as the rank's own data.
DEVICE bool sum_line(const Burst& burst, u32 at, Type type, Eight& result) {
  Eight data[kSummedRanks];
  u32 ranks = burst.rank.ranks;
  bool ok = ranks <= 4 ? poll_sources<4>(burst, 0, at, result, data) : poll_sources<8>(burst, 0, at, result, data);
  FOR_SUMMED(type, result = sum_of<N>(data, ranks))
  return ok;
}

// A pair has the longest shares and only one line to wait for, so it sums whole stripes. Two terms need no order.
template <u32 Depth> DEVICE bool sum_pair(const Burst& burst, Type type) {
  const Outline& outline = burst.cut.outline;
  int bytes = burst.message() == 0 ? burst.bytes(outline.input_chunk) : 0;
  FOR_STRIPES(at, bytes) {
    Stripe<Depth> sums = read<Depth>(burst, burst.call.input + (burst.offset(outline.input_chunk) + at), bytes - at), theirs;
    if (!poll(burst, 0, burst.line(at, false), bytes - at, theirs)) return false;
    FOR_SUMMED(type, FOR_LINES(i, skip) sums.line[i] = sum_of<N>({sums.line[i], theirs.line[i]}, 2))
    if (outline.forwards) send(burst, burst.links[0].theirs + burst.line(at, true), bytes - at, sums);
    write(burst, burst.call.output + (burst.offset(outline.output_chunk) + at), bytes - at, sums);
  }
  return true;
}

// Any other reduction takes its sources in batches. Between two, it keeps its `Total` as plain words, so that one loop
// of polls serves all types.
constexpr u32 kBatchRanks = 4;
struct KeptTotal { u32 word[9]; };

template <class N>
DEVICE void add_batch(KeptTotal& kept, Eight (&data)[kBatchRanks], u32 first, u32 ranks, const Arithmetic& how, Eight& result) {
  using Sums = Total<N, kLineElements<N>>;
  union { KeptTotal kept; Sums total; } both = {kept};
  Sums total = first ? both.total : Sums::empty();
  ROLLED for (u32 rank = first; rank < lesser(first + kBatchRanks, ranks); rank++) {
    total.add(data[0], rank, how);
    // Registers cannot be indexed, so the next source moves to the front.
    UNROLLED for (u32 i = 1; i < kBatchRanks; i++) data[i - 1] = data[i];
  }
  both.total = total, kept = both.kept;
  if (first + kBatchRanks < ranks) return;
  total.finish(how);
  result = narrowed<N>(total.sums);
}

DEVICE bool reduce_line(const Burst& burst, u32 at, Eight& result) {
  // Opaque, or what each type and operator needs would be worked out ahead of plain sums too.
  Arithmetic how = arithmetic(opaque(burst.call.shape), opaque<u32>(burst.rank.ranks), kComplete);
  KeptTotal kept = {};
  ROLLED for (u32 first = 0; first < burst.rank.ranks; first += kBatchRanks) {
    Eight data[kBatchRanks];
    if (!poll_sources<kBatchRanks>(burst, first, at, result, data)) return false;
    FOR_NUMBER(how.type, add_batch<N>(kept, data, first, burst.rank.ranks, how, result))
  }
  return true;
}

// Returns false if the call has failed; it then sends nothing that it could not compute.
DEVICE bool reduce(const Burst& burst) {
  const Outline& outline = burst.cut.outline;
  Arithmetic how = arithmetic(burst.call.shape, burst.rank.ranks, kComplete);
  bool is_sum = how.op == kSum && !how.divisor && (how.type == kF32 || how.type == kBf16 || how.type == kF16);
  if (is_sum && burst.rank.ranks == 2) return burst.is_deep() ? sum_pair<kDeepStripe>(burst, how.type) : sum_pair<1>(burst, how.type);
  int bytes = burst.bytes(outline.input_chunk);
  ROLLED for (int at = burst.member() * 8; at < bytes; at += burst.cut.messages * burst.stride()) {
    Eight result = read<1>(burst, burst.call.input + (burst.offset(outline.input_chunk) + at), bytes - at).line[0];
    if (!(is_sum && burst.rank.ranks <= kSummedRanks ? sum_line(burst, at, how.type, result) : reduce_line(burst, at, result)))
      return false;
    if (outline.forwards)
      ROLLED for (u32 i = 0; i < burst.rank.link_count; i++)
        burst.send(burst.links[burst.wrap(burst.rank.rank + i)].theirs + burst.line(at, true), result);
    write<1>(burst, burst.call.output + (burst.offset(outline.output_chunk) + at), bytes - at, {result});
  }
  return true;
}
