// The flagged wire: a small collective, in as few instructions as will do. A lone warp runs about 400 of
// them in a microsecond, so the host has decoded the schedule, and no thread hands anything to another.
//
// A line is two 8-byte words, each 4 bytes of data under a flag. A word is stored at once, so data that shows
// its flag needs no fence. A port has room for the lines of two calls, which take turns. In every call the
// first warp trades headers with all peers. That checks their descriptors, and shows that they have left the
// call before, so the next call's lines are free without any credit.
#pragma once
#include "average.h"
#include "link.h"

// The data of a line.
struct Eight {
  u32 word[2];

  DEVICE Eight of(Pair line) { return {{(u32)line.first, (u32)line.second}}; }
  template <class N> METHOD typename N::Wide element(u32 index) const { return extract<N>(word, index); }
};

OUTLINED u64 load_ragged(const u8* at, u32 bytes) {
  u64 word = 0;
  UNROLLED for (u32 i = 0; i < 8; i++) word |= i < bytes ? (u64)at[i] << 8 * i : 0;
  return word;
}

OUTLINED void store_ragged(u8* at, u32 bytes, u64 word) {
  UNROLLED for (u32 i = 0; i < 8; i++) if (i < bytes) at[i] = word >> 8 * i;
}

// One lane's call. `at` is always a multiple of 8 within the lane's share of a chunk.
struct Burst {
  const Rank& rank;
  FlaggedCall call;
  FlaggedCut cut;
  Link* links;  // the lane's, to every other rank in order
  u32 share, threads;
  Caller caller;
  u32 turn;  // the lane's flagged calls before this one

  // Never zero. It wraps after a few calls, so that every test crosses a wrap.
  METHOD u32 flag() const { return (turn - 32) | 1u << 31; }

  // The lines of each turn are wiped twice per wrap, so that no stale flag survives to come round again.
  METHOD bool wipes() const { return (turn - 40) % (1u << 30) < 2; }

  METHOD u32 lines() const { return rank.lines_at + turn % 2 * rank.line_bytes; }

  // What follows a reduction is a `second` message, in the second half of the call's lines.
  METHOD u32 line(u32 at, bool second) const { return lines() + (second ? rank.line_bytes / 2 : 0) + 2 * at; }
  METHOD u32 stale(Pair line) const { return ((u32)(line.first >> 32) ^ flag()) | ((u32)(line.second >> 32) ^ flag()); }

  METHOD u32 peer(u32 link) const { return link + (link >= rank.rank); }
  METHOD u32 wrap(u32 link) const { return link < rank.link_count ? link : link - rank.link_count; }

  METHOD void send(u8* port, u32 line, Eight data) const {
    u64 fresh = (u64)flag() << 32;
    store_pair((u64*)(port + line), {fresh | data.word[0], fresh | data.word[1]});
  }

  METHOD u32 offset(u32 chunk, u32 at) const { return chunk * cut.chunk_bytes + share * cut.share_bytes + at; }

  // The bytes of the share from `at` on, which may be fewer than none.
  METHOD int left(u32 chunk, u32 at) const {
    u32 end = lesser((chunk + 1) * cut.chunk_bytes, cut.total_bytes);
    return lesser<int>(end - offset(chunk, at), cut.share_bytes - at);
  }

  METHOD Eight read(u32 chunk, u32 at, u32 bytes) const {
    const u8* from = call.input + offset(chunk, at);
    return bit_cast<Eight>(bytes >= 8 && (u64)from % 8 == 0 ? *(const u64*)from : load_ragged(from, bytes));
  }

  METHOD void write(u32 chunk, u32 at, u32 bytes, Eight data) const {
    u8* to = call.output + offset(chunk, at);
    if (bytes >= 8 && (u64)to % 8 == 0) *(u64*)to = bit_cast<u64>(data);
    else store_ragged(to, bytes, bit_cast<u64>(data));
  }
};

// Every line of `count` messages, each on one of the threads behind the first warp.
#define FOR_LINES(burst, count, message, at)                                                                 \
  ROLLED for (u32 item = thread_index() - 32, message, at;                                                   \
              message = item >> burst.cut.shift, at = (item - (message << burst.cut.shift)) * 8, message < (count); \
              item += burst.threads - 32)

DEVICE void push(const Burst& burst) {
  const Outline& outline = burst.cut.outline;
  FOR_LINES(burst, (u32)outline.pushes.count + outline.keeps, message, at) {
    bool sends = message < outline.pushes.count;
    u32 link = burst.wrap(outline.pushes.first + (sends ? message : 0));
    u32 chunk = !sends ? outline.input_chunk : outline.pushes.by_peer ? burst.peer(link) : 0;
    int bytes = burst.left(chunk, at);
    if (bytes <= 0) continue;
    u8* port = burst.links[link].theirs;
    Eight data = burst.read(chunk, at, bytes);
    if (sends) burst.send(port, burst.line(at, false), data);
    else burst.write(outline.output_chunk, at, bytes, data);
  }
}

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

template <class N> DEVICE Eight sum_of(const Eight (&data)[kSummedRanks], u32 ranks) {
  float sums[kLineElements<N>];
  begin<N>(sums, data[0]);
  UNROLLED for (u32 i = 1; i < kSummedRanks; i++) if (i < ranks) fold<N>(sums, data[i], {kF32, kSum, 0});
  return narrowed<N>(sums);
}

// `result` starts as the rank's own data.
DEVICE bool sum_line(const Burst& burst, u32 at, Type type, Eight& result) {
  Eight data[kSummedRanks];
  u32 ranks = burst.rank.ranks;
  bool ok = ranks <= 2   ? poll_sources<2>(burst, 0, at, result, data)
            : ranks <= 4 ? poll_sources<4>(burst, 0, at, result, data)
                         : poll_sources<8>(burst, 0, at, result, data);
  result = type == kF32 ? sum_of<Native<u32, float>>(data, ranks) : type == kBf16 ? sum_of<Brain>(data, ranks) : sum_of<Half>(data, ranks);
  return ok;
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
  FOR_LINES(burst, outline.reduces, message, at) {
    int bytes = burst.left(outline.input_chunk, at);
    if (bytes <= 0) break;
    Eight result = burst.read(outline.input_chunk, at, bytes);
    Arithmetic how = arithmetic(burst.call.shape, burst.rank.ranks, kComplete);
    bool is_sum = how.op == kSum && !how.divisor && (how.type == kF32 || how.type == kBf16 || how.type == kF16);
    if (!(is_sum && burst.rank.ranks <= kSummedRanks ? sum_line(burst, at, how.type, result) : reduce_line(burst, at, result)))
      return false;
    if (outline.forwards)
      ROLLED for (u32 i = 0; i < burst.rank.link_count; i++)
        burst.send(burst.links[burst.wrap(burst.rank.rank + i)].theirs, burst.line(at, true), result);
    burst.write(outline.output_chunk, at, bytes, result);
  }
  return true;
}

DEVICE bool pull(const Burst& burst) {
  const Outline& outline = burst.cut.outline;
  FOR_LINES(burst, outline.pulls.count, message, at) {
    u32 link = burst.wrap(outline.pulls.first + message), chunk = outline.pulls.by_peer ? burst.peer(link) : 0;
    int bytes = burst.left(chunk, at);
    if (bytes <= 0) continue;
    const u64* address = (const u64*)(burst.links[link].mine + burst.line(at, outline.reduces));
    Pair line;
    for (SpinWait wait(burst.caller); line = load_pair(address), burst.stale(line);)
      if (!wait.lasts(burst.peer(link))) return false;
    burst.write(chunk, at, bytes, Eight::of(line));
  }
  return true;
}

// The peer's next lines here follow our next call's header, which follows this call's end.
OUTLINED void wipe(const Link* links, u32 link_count, u32 from, u32 bytes, u32 threads) {
  ROLLED for (u32 i = 0; i < link_count; i++)
    ROLLED for (u32 at = thread_index() * 16; at < bytes; at += threads * 16) store_pair((u64*)(links[i].mine + from + at), {});
  fence_release();
}

// Runs the call if the rank is `open`. Each of the first threads minds a `link`, and also leaves its counters in the
// burst's. Returns whether this thread's part went well.
DEVICE bool run_burst(const Burst& burst, bool open, Link& link) {
  bool minds_link = thread_index() < burst.rank.link_count, ok = open;
  if (ok && thread_index() >= 32) push(burst);
  if (ok && minds_link && (ok = await(burst.caller, link, true, kCells - 1, false))) post(link, {burst.caller.descriptor, {}});
  // In place, what follows writes what the pushes read.
  block_barrier();
  if (thread_index() >= 32) {
    ok = ok && reduce(burst) && pull(burst);
  } else if (ok && minds_link && (ok = await(burst.caller, link, false, 0, true))) {
    consume(link);
    infer_credit(link, link.sent - 1);
    keep_counters(burst.links[thread_index()], link);
  }

  if (burst.wipes()) {
    block_barrier();
    if (open) wipe(burst.links, burst.rank.link_count, burst.lines(), burst.rank.line_bytes, burst.threads);
  }
  return ok;
}
