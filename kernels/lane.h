// One block running one lane of a schedule on plain memory: a round at a time, for one slice of its share.
//
// Thread t minds link t (and t + threads, and so on): it alone waits on that link and posts to it. All
// threads move data. A barrier stands between the two kinds of work.
#pragma once
#include "part.h"
#include "step.h"

// Where a kind of operand starts in the current slice, and how far apart its indices lie.
struct alignas(16) Base {
  u8* start;
  u64 stride;
};

// A block's shared memory.
struct Lane {
  union {
    Task task;  // its program follows
    u64 words[kArgumentWords];
  };
  Link links[kMaxLinks];
  Base bases[kFirstLinkBase + 2 * kMaxLinks];
  u8* operands[kMaxOperands];
  Caller caller;
  u32 skewed;  // nonzero if some operand of the round is not at the start of a sector
  u32 failed[2], declined;
};

// The bytes at `offset` in every chunk.
struct Slice {
  u64 offset;
  u32 bytes;

  // The distance between the positions of a message, and between scratch places.
  METHOD u32 stride() const { return (bytes + 15) & ~15u; }
};

struct Round {
  const u32* words;
  u32 links;

  METHOD u32 steps() const { return words[0] & 0xffff; }
  METHOD u32 operands() const { return words[0] >> 16; }
  METHOD Crews crews() const { return Crews::of(words[1]); }
  METHOD u32 duties(u32 link) const { return words[2 + link]; }
  METHOD const u32* step(u32 index) const { return words + 2 + links + 2 * index; }
  METHOD const u32* end() const { return step(steps()) + operands(); }
};

#define FOR_MY_SHARE(i, count) ROLLED for (u32 i = thread_index(); i < (count); i += lane.task.head.threads)
#define FOR_MY_LINKS(i) FOR_MY_SHARE(i, lane.task.head.link_count)

// A barrier that all threads leave with the same answer: whether all were `ok`. Calls take turns with
// `Turn`, so that nobody writes a word that a slower thread has yet to read.
template <u32 Turn> DEVICE bool together(Lane& lane, bool ok) {
  if (!ok) lane.failed[Turn] = 1;
  block_barrier();
  return !lane.failed[Turn];
}

// Turns the round's operands into addresses, once for all threads. Ends with a barrier.
DEVICE void resolve(Lane& lane, Round round) {
  const u32* operands = round.step(round.steps());
  FOR_MY_SHARE(i, round.operands()) {
    Base base = lane.bases[operands[i] & 0xffff];
    u8* address = lane.operands[i] = base.start + (operands[i] >> 16) * base.stride;
    if ((u64)address % kSectorBytes) lane.skewed = 1;
  }
  block_barrier();
}

// The steps of a round run side by side, each on a crew of its own while there are enough.
DEVICE void run_steps(Lane& lane, Round round, Slice slice) {
  const Head& head = lane.task.head;
  Crew crew;
  u32 crews = round.crews().count, index = round.crews().assign(thread_index(), crew);
  if (index >= crews) return;
  ROLLED for (; index < round.steps(); index += crews) {
    u32 where = round.step(index)[0], what = round.step(index)[1];
    u64 start = (where & 0xffff) * head.chunk_bytes + slice.offset;
    if (start >= head.total_bytes) continue;
    u32 bytes = lesser<u64>(slice.bytes, head.total_bytes - start);
    u8* const* operands = lane.operands + (where >> 16);
    Step step = {operands, operands + (what & 0xff), what & 0xff, what >> 8 & 0xff, lane.skewed != 0};
    Arithmetic how = arithmetic(head.shape, head.ranks, Action(what >> 16));
    if (what >> 16 == kScale) FOR_NUMBER(how.type, scale<N>(step, lane.task.scalar, bytes, crew))
    else if (step.sources == 1 && how.divisor <= 1) copy(step, bytes, crew);
    else FOR_NUMBER(how.type, reduce<N>(step, how, bytes, crew))
  }
}

DEVICE bool open_fifos(Lane& lane, Round round, Slice slice) {
  FOR_MY_LINKS(i) {
    Link& link = lane.links[i];
    u32 duties = round.duties(i);
    lane.bases[kFirstLinkBase + 2 * i] = {slot(link, link.mine, link.received), slice.stride()};
    lane.bases[kFirstLinkBase + 2 * i + 1] = {slot(link, link.theirs, link.sent), slice.stride()};
    if (!await(lane.caller, link, duties & kAwaitRoom, link.depth - 1, duties & kAwaitMessage)) return false;
  }
  return true;
}

DEVICE void close_fifos(Lane& lane, Round round, Slice slice) {
  FOR_MY_LINKS(i) {
    Link& link = lane.links[i];
    u32 duties = round.duties(i), positions = duties >> 16;
    if (duties & kConsume) consume(link);
    if (!(duties & kPost)) continue;
    if (positions) publish(link);
    post(link, {lane.caller.descriptor, {positions * slice.stride(), 0}});
  }
}
