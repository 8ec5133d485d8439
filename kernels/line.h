// The lines of the flagged wire: where a call's lie, and how a thread moves them.
//
// A line is two 8-byte words, each 4 bytes of data under a flag. A word is stored at once, so data that shows
// its flag needs no fence. A port has room for the lines of two calls, which take turns.
#pragma once
#include "link.h"
#include "number.h"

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

// The first threads, among which some mind the links: a whole warp of any GPU, or half of a smaller block.
constexpr u32 kLinkThreads = kThreads < 128 ? kThreads / 2 : 64;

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

  // A thread's place among those that move data. The link threads come last.
  METHOD u32 member() const { return thread_index() - kLinkThreads + (thread_index() < kLinkThreads ? threads : 0); }

  // Each message has a group of threads, which take its lines in turn.
  METHOD u32 message() const { return member() >> cut.shift; }
  METHOD u32 stride() const { return 8 << cut.shift; }
  METHOD u32 start() const { return member() * 8 & (stride() - 1); }

  // Whether this thread is in a group, and whether it has more than one line.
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
  return (u64)at % 8 == 0 && (Depth > 1 ? ((left - 1) & (burst.stride() - 1)) >= 7 : left >= 8);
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
