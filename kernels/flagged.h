// `convoke_flagged`: a small collective, in as few instructions as will do. A lone warp runs about 400 of
// them in a microsecond, so the host has decoded the schedule, and no thread hands anything to another.
//
// A line is two 8-byte words, each 4 bytes of data under a flag. A word is stored at once, so data that shows
// its flag needs no fence. A port has room for the lines of two calls, which take turns. In every call the
// first warp trades headers with all peers. That checks their descriptors, and shows that they have left the
// call before, so the next call's lines are free without any credit.
#pragma once
#include "average.h"
#include "part.h"

#define TASK(part, field) FIELD(part, FlaggedTask, field)
#define ENTRY_OF(part, list, index) (part).word(__builtin_offsetof(FlaggedTask, list) / 8 + (index))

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
  Part part;
  Caller caller;
  u32 turn;  // the lane's flagged calls before this one

  // Never zero. It wraps after a few calls, so that every test crosses a wrap.
  METHOD u32 flag() const { return (turn - 32) | 1u << 31; }

  // The lines of each turn are wiped twice per wrap, so that no stale flag survives to come round again.
  METHOD bool wipes() const { return (turn - 40) % (1u << 30) < 2; }

  METHOD u32 lines() const { return turn % 2 * TASK(part, line_bytes); }
  METHOD u32 line(u32 at) const { return part.lane * TASK(part, port_bytes) + lines() + 2 * at; }
  METHOD u32 stale(Pair line) const { return ((u32)(line.first >> 32) ^ flag()) | ((u32)(line.second >> 32) ^ flag()); }

  METHOD void send(u64 address, u32 at, Eight data) const {
    u64 fresh = (u64)flag() << 32;
    store_pair((u64*)(address + line(at)), {fresh | data.word[0], fresh | data.word[1]});
  }

  METHOD u32 offset(u32 chunk, u32 at) const {
    return chunk * (u32)HEAD(part, chunk_bytes) + part.lane * (u32)HEAD(part, share_bytes) + at;
  }

  // The bytes of the share from `at` on, which may be fewer than none.
  METHOD int left(u32 chunk, u32 at) const {
    u32 end = lesser((chunk + 1) * (u32)HEAD(part, chunk_bytes), (u32)HEAD(part, total_bytes));
    return lesser<int>(end - offset(chunk, at), (u32)HEAD(part, share_bytes) - at);
  }

  METHOD Eight read(u32 chunk, u32 at, u32 bytes) const {
    const u8* from = HEAD(part, input) + offset(chunk, at);
    return bit_cast<Eight>(bytes >= 8 && (u64)from % 8 == 0 ? *(const u64*)from : load_ragged(from, bytes));
  }

  METHOD void write(u32 chunk, u32 at, u32 bytes, Eight data) const {
    u8* to = HEAD(part, output) + offset(chunk, at);
    if (bytes >= 8 && (u64)to % 8 == 0) *(u64*)to = bit_cast<u64>(data);
    else store_ragged(to, bytes, bit_cast<u64>(data));
  }
};

// Every line of `count` messages, each on one of the threads behind the first warp.
#define FOR_LINES(part, count) \
  ROLLED for (u32 item = thread_index() - 32; item >> TASK(part, shift) < (count); item += HEAD(part, threads) - 32)

struct Move {
  u64 address;
  u32 other, chunk, at;

  DEVICE Move of(u64 entry, u32 item, u32 shift) {
    return {entry << 8 >> 8, (u32)(entry >> 56) & 15, (u32)(entry >> 60), (item & ((1u << shift) - 1)) * 8};
  }
};

DEVICE void push(const Burst& burst) {
  const Part& part = burst.part;
  FOR_LINES(part, TASK(part, pushes)) {
    Move move = Move::of(ENTRY_OF(part, push, item >> TASK(part, shift)), item, TASK(part, shift));
    int bytes = burst.left(move.chunk, move.at);
    if (bytes <= 0) continue;
    Eight data = burst.read(move.chunk, move.at, bytes);
    if (move.address) burst.send(move.address, move.at, data);
    else burst.write(move.other, move.at, bytes, data);
  }
}

template <class N> DEVICE Eight reduce_line(Eight (&data)[kMaxFlaggedRanks], u32 ranks, const Arithmetic& how) {
  constexpr u32 kCount = 8 / sizeof(typename N::Bits);
  typename N::Wide sums[kCount];
  begin<N>(sums, data[0]);
  if (!N::kInteger && kCount <= 4 && how.op == kSum) {
    UNROLLED for (u32 i = 1; i < kMaxFlaggedRanks; i++) if (i < ranks) fold<N>(sums, data[i], {how.type, kSum, 0});
  } else {
    ROLLED for (u32 rank = 1; rank < ranks; rank++) {
      // Registers cannot be indexed, so the next source moves to the front.
      UNROLLED for (u32 i = 1; i < kMaxFlaggedRanks; i++) data[i - 1] = data[i];
      fold<N>(sums, data[0], how);
    }
  }
  average<N>(sums, how, data, ranks);
  Eight result = {};
  UNROLLED for (u32 i = 0; i < kCount; i++) insert<N>(result.word, i, sums[i]);
  return result;
}

// Reads `Count` sources, all at once so that their latencies overlap.
template <u32 Count> DEVICE bool poll_sources(const Burst& burst, u32 at, Eight (&data)[kMaxFlaggedRanks]) {
  const Part& part = burst.part;
  for (Patience patience(burst.caller);;) {
    u32 line_at = burst.line(at), stale[Count], any = 0;
    Pair lines[Count];
    UNROLLED for (u32 i = 0; i < Count; i++) lines[i] = load_pair((const u64*)(ENTRY_OF(part, source, i) + line_at));
    UNROLLED for (u32 i = 0; i < Count; i++) data[i] = Eight::of(lines[i]), any |= stale[i] = burst.stale(lines[i]);
    if (!any) return true;
    if (patience.spins()) continue;
    u32 late = TASK(part, rank) == 0;
    UNROLLED for (u32 i = 0; i < Count; i++) late = stale[i] && i < HEAD(part, ranks) && i != TASK(part, rank) ? i : late;
    if (!patience.looks(late)) return false;
  }
}

// Returns false if the call has failed; it then sends nothing that it could not compute.
DEVICE bool reduce(const Burst& burst) {
  const Part& part = burst.part;
  FOR_LINES(part, TASK(part, reduces)) {
    u32 at = item * 8;
    int bytes = burst.left(TASK(part, input_chunk), at);
    if (bytes <= 0) break;
    Eight result = burst.read(TASK(part, input_chunk), at, bytes), data[kMaxFlaggedRanks] = {};
    u32 ranks = HEAD(part, ranks);
    bool arrived = ranks <= 2   ? poll_sources<2>(burst, at, data)
                   : ranks <= 4 ? poll_sources<4>(burst, at, data)
                                : poll_sources<8>(burst, at, data);
    if (!arrived) return false;
    UNROLLED for (u32 i = 0; i < kMaxFlaggedRanks; i++) data[i] = i == TASK(part, rank) ? result : data[i];
    Arithmetic how = arithmetic(HEAD(part, shape), ranks, kComplete);
    if (how.type == kF32) result = reduce_line<Native<u32, float>>(data, ranks, how);
    else FOR_NUMBER(how.type, result = reduce_line<N>(data, ranks, how))
    ROLLED for (u32 i = 0; i < TASK(part, forwards); i++) burst.send(ENTRY_OF(part, forward, i), at, result);
    burst.write(TASK(part, output_chunk), at, bytes, result);
  }
  return true;
}

DEVICE void pull(const Burst& burst) {
  const Part& part = burst.part;
  FOR_LINES(part, TASK(part, pulls)) {
    Move move = Move::of(ENTRY_OF(part, pull, item >> TASK(part, shift)), item, TASK(part, shift));
    int bytes = burst.left(move.chunk, move.at);
    if (bytes <= 0) continue;
    const u64* address = (const u64*)(move.address + burst.line(move.at));
    Pair line;
    for (Patience patience(burst.caller); line = load_pair(address), burst.stale(line);)
      if (!patience.lasts(move.other)) return;
    burst.write(move.chunk, move.at, bytes, Eight::of(line));
  }
}

// The peer's next lines here follow our next call's header, which follows this kernel's end.
OUTLINED void wipe(const Link* links, u32 link_count, u32 from, u32 bytes, u32 threads) {
  ROLLED for (u32 i = 0; i < link_count; i++) {
    u8* lines = links[i].mine + kDataAt + links[i].depth * links[i].slot_bytes + from;
    ROLLED for (u32 at = thread_index() * 16; at < bytes; at += threads * 16) store_pair((u64*)(lines + at), {});
  }
  fence_release();
}

DEVICE void run_flagged(const Arguments& arguments) {
  Part part = Part::find(arguments);
  State* state = HEAD(part, state);
  // Each of the first threads minds a link.
  bool minds_link = thread_index() < HEAD(part, link_count);
  Link link = {};
  if (minds_link) link = part.links()[thread_index()];
  Pair counters = load_pair(&state->lanes[part.lane].calls);
  bool open = !load_relaxed(&state->closed);
  Burst burst = {part, part.caller(counters.first), (u32)counters.second};

  if (open && thread_index() >= 32) push(burst);
  minds_link = minds_link && open && await(burst.caller, link, true, kCells - 1, false);
  if (minds_link) post(link, {burst.caller.descriptor, {}});
  // In place, what follows writes what the pushes read.
  block_barrier();
  if (open && thread_index() < 32) {
    part.count_call(counters.first, thread_index(), 32);
    if (thread_index() == 0) state->lanes[part.lane].flagged = burst.turn + 1;
    if (minds_link && await(burst.caller, link, false, 0, true)) {
      consume(link);
      keep_counters(part.links()[thread_index()], link);
    }
  } else if (open && reduce(burst)) {
    pull(burst);
  }

  if (burst.wipes()) {
    block_barrier();
    if (open) wipe(part.links(), HEAD(part, link_count), burst.lines(), TASK(part, line_bytes), HEAD(part, threads));
  }
  part.leave();
}
