// The flagged wire: a small collective, in as few instructions as will do. A lone warp runs about 400 of
// them in a microsecond, so the host has decoded the schedule, and no thread hands anything to another.
//
// A line is two 8-byte words, each 4 bytes of data under a flag. A word is stored at once, so data that shows
// its flag needs no fence. A port has room for the lines of two calls, which take turns. In every call the
// first warp trades headers with all peers. That checks their descriptors, and shows that they have left the
// call before, so the next call's lines are free without any credit.
#pragma once
#include "average.h"
#include "offer.h"

// The data of a line.
struct Eight {
  u32 word[2];

  DEVICE Eight of(Pair line) { return {{(u32)line.first, (u32)line.second}}; }
  DEVICE Eight of(u64 bits) { return {{(u32)bits, (u32)(bits >> 32)}}; }
  METHOD u64 bits() const { return (u64)word[1] << 32 | word[0]; }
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

// The lines of one message that a thread moves at once, so that their latencies overlap. If there is a thread for each
// line, the `Depth` is 1.
template <u32 Depth> struct Stripe { Eight line[Depth]; };
constexpr u32 kDeepStripe = 4;

// No GPU has a wider warp.
constexpr u32 kWidestWarp = 64;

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

  // A thread's place among those that move data. The first warp minds the links, so it comes last.
  METHOD u32 member() const { return thread_index() - kWidestWarp + (thread_index() < kWidestWarp ? threads : 0); }

  // Each message has a group of threads, which take its lines in turn.
  METHOD u32 message() const { return member() >> cut.shift; }
  METHOD u32 stride() const { return 8 << cut.shift; }
  METHOD u32 start() const { return member() * 8 & (stride() - 1); }
  METHOD bool moves() const { return message() < cut.messages; }
  METHOD bool is_deep() const { return cut.share_bytes > stride(); }

  METHOD u32 offset(u32 chunk) const { return chunk * cut.chunk_bytes + share * cut.share_bytes; }

  // The bytes of the share, which may be fewer than none.
  METHOD int bytes(u32 chunk) const {
    u32 end = lesser((chunk + 1) * cut.chunk_bytes, cut.total_bytes);
    return lesser<int>(end - offset(chunk), cut.share_bytes);
  }

  METHOD Pair flagged(Eight data) const { return {(u64)flag() << 32 | data.word[0], (u64)flag() << 32 | data.word[1]}; }
  METHOD void send(u8* line, Eight data) const { store_pair((u64*)line, flagged(data)); }
};

// This thread's stripes in a share of so many `bytes`.
#define FOR_STRIPES(at, bytes) ROLLED for (int at = burst.start(); at < (bytes); at = Depth > 1 ? at + Depth * burst.stride() : (bytes))

// The lines of a stripe. Line `i` is `skip` bytes of data behind the first, and exists if that is less than what is `left`
// of the share. The first always does.
#define FOR_LINES(i, skip) UNROLLED for (u32 i = 0, skip = 0; i < Depth; i++, skip += burst.stride())

// Whether the stripe's lines are all aligned and whole.
template <u32 Depth> DEVICE bool is_tidy(const Burst& burst, const u8* at, u32 left) {
  return (u64)at % 8 == 0 && (Depth > 1 ? (left - 1 & burst.stride() - 1) >= 7 : left >= 8);
}

template <u32 Depth> DEVICE Stripe<Depth> read(const Burst& burst, const u8* from, u32 left) {
  u64 bits[Depth];
  // Past the end it repeats the first line. Behind a branch, each load would wait for the one before it.
  if (is_tidy<Depth>(burst, from, left)) FOR_LINES(i, skip) bits[i] = *(const u64*)(from + (skip < left ? skip : 0));
  else FOR_LINES(i, skip) bits[i] = i == 0 || skip < left ? load_ragged(from + skip, left - skip) : 0;
  Stripe<Depth> data;
  FOR_LINES(i, skip) data.line[i] = Eight::of(bits[i]);
  return data;
}

template <u32 Depth> DEVICE void write(const Burst& burst, u8* to, u32 left, const Stripe<Depth>& data) {
  if (is_tidy<Depth>(burst, to, left)) {
    FOR_LINES(i, skip) if (i == 0 || skip < left) *(u64*)(to + skip) = data.line[i].bits();
  } else {
    FOR_LINES(i, skip) if (i == 0 || skip < left) store_ragged(to + skip, left - skip, data.line[i].bits());
  }
}

template <u32 Depth> DEVICE void send(const Burst& burst, u8* first, u32 left, const Stripe<Depth>& data) {
  FOR_LINES(i, skip) if (i == 0 || skip < left) burst.send(first + 2 * skip, data.line[i]);
}

// It reads no line again once it has come, since that may cross the link.
template <u32 Depth> DEVICE bool poll(const Burst& burst, u32 link, u32 first, u32 left, Stripe<Depth>& data) {
  const u8* from = burst.links[link].mine + first;
  Pair lines[Depth];
  FOR_LINES(i, skip) lines[i] = i == 0 || skip < left ? Pair{} : burst.flagged({});
  for (SpinWait wait(burst.caller);;) {
    u32 stale = 0;
    FOR_LINES(i, skip) if (Depth == 1 || burst.stale(lines[i])) lines[i] = load_pair((const u64*)(from + 2 * skip));
    FOR_LINES(i, skip) stale |= burst.stale(lines[i]);
    if (!stale) break;
    if (!wait.lasts(burst.peer(link))) return false;
  }
  FOR_LINES(i, skip) data.line[i] = Eight::of(lines[i]);
  return true;
}

template <u32 Depth> DEVICE void push(const Burst& burst) {
  const Outline& outline = burst.cut.outline;
  u32 message = burst.message();
  if (message >= (u32)outline.pushes.count + outline.keeps) return;
  bool sends = message < outline.pushes.count;
  u32 link = burst.wrap(outline.pushes.first + (sends ? message : 0));
  u32 chunk = !sends ? outline.input_chunk : outline.pushes.by_peer ? burst.peer(link) : 0;
  int bytes = burst.bytes(chunk);
  FOR_STRIPES(at, bytes) {
    u8* port = burst.links[link].theirs;
    Stripe<Depth> data = read<Depth>(burst, burst.call.input + (burst.offset(chunk) + at), bytes - at);
    if (sends) send(burst, port + burst.line(at, false), bytes - at, data);
    else write(burst, burst.call.output + (burst.offset(outline.output_chunk) + at), bytes - at, data);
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

template <u32 Depth> DEVICE bool pull(const Burst& burst) {
  const Outline& outline = burst.cut.outline;
  if (burst.message() >= outline.pulls.count) return true;
  u32 link = burst.wrap(outline.pulls.first + burst.message()), chunk = outline.pulls.by_peer ? burst.peer(link) : 0;
  int bytes = burst.bytes(chunk);
  FOR_STRIPES(at, bytes) {
    Stripe<Depth> data;
    if (!poll(burst, link, burst.line(at, outline.reduces), bytes - at, data)) return false;
    write(burst, burst.call.output + (burst.offset(chunk) + at), bytes - at, data);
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
DEVICE bool run_burst(const Burst& burst, bool open, bool spreads, Link& link) {
  bool minds_link = thread_index() < burst.rank.link_count, ok = open;
  if (ok && minds_link && (ok = await(burst.caller, link, true, kCells - 1, false)))
    post(link, {burst.caller.descriptor, {0, spreads ? kSpreads : 0}});
  if (ok && burst.moves()) burst.is_deep() ? push<kDeepStripe>(burst) : push<1>(burst);
  // In place, what follows writes what the pushes read.
  block_barrier();
  // The header comes first, since a peer that makes another call may never send the lines.
  if (ok && minds_link && (ok = await<false>(burst.caller, link, false, 0, true))) {
    consume(link);
    infer_credit(link, link.sent - 1);
    keep_counters(burst.links[thread_index()], link);
  }
  if (ok && burst.moves())
    ok = (!burst.cut.outline.reduces || reduce(burst)) && (burst.is_deep() ? pull<kDeepStripe>(burst) : pull<1>(burst));

  if (burst.wipes()) {
    block_barrier();
    if (open) wipe(burst.links, burst.rank.link_count, burst.lines(), burst.rank.line_bytes, burst.threads);
  }
  return ok;
}
