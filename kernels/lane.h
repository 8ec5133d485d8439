// One block running one lane of a schedule: every round, once per slice of the lane's share.
//
// Thread t minds link t (and t + threads, and so on): it alone waits on that link and posts to it. All
// threads move data. A barrier stands between the two kinds of work.
#pragma once
#include "flagged.h"

// A block's shared memory.
struct Lane {
  union {
    Task task;  // its program follows
    u64 words[kArgumentWords];
  };
  Link links[kMaxLinks];
  Base bases[kFirstLinkBase + 2 * kMaxLinks];
  Caller caller;
  u64 offset;  // of the slice in each chunk
  u32 bytes;   // of the slice
  u32 failed[2];
};

#define FOR_MY_LINKS(i) ROLLED for (u32 i = thread_index(); i < lane.task.link_count; i += lane.task.threads)

// A barrier that all threads leave with the same answer: whether all were `ok`. Calls take turns with
// `Turn`, so that nobody writes a word that a slower thread has yet to read.
template <u32 Turn> DEVICE bool together(Lane& lane, bool ok) {
  if (!ok) lane.failed[Turn] = 1;
  block_barrier();
  return !lane.failed[Turn];
}

struct Round {
  const u32* words;

  METHOD u32 length() const { return words[0]; }
  METHOD u32 steps() const { return words[1]; }
  METHOD bool receives(u32 link) const { return words[2 + link] & 1; }
  METHOD bool sends(u32 link) const { return words[2 + link] >> 16; }
  METHOD u32 positions(u32 link) const { return (words[2 + link] >> 16) - 1; }
  METHOD const u32* step(u32 index, u32 links) const { return words + words[2 + links + index]; }
};

DEVICE u32 position_bytes(const Lane& lane) { return (lane.bytes + 15) & ~15u; }

DEVICE Arithmetic arithmetic(const Task& task, Action action) {
  Op op = Op(task.shape >> 8 & 15);
  bool divides = op == kAvg && action == kComplete;
  return {Type(task.shape >> 4 & 15), op == kAvg || action == kAdd ? kSum : op, divides ? task.ranks : 0, action == kScale, task.scalar};
}

// The steps of a round run side by side, each on a crew of its own while there are enough. Crews are
// drawn from the back, which leaves the links' threads free when there is little to do.
DEVICE bool run_steps(Lane& lane, Round round) {
  const Task& task = lane.task;
  if (round.steps() == 0) return true;
  u32 crews = lesser(round.steps(), task.threads / 32), size = task.threads / 32 / crews * 32;
  u32 place = (task.threads - 32 - (thread_index() & ~31u)) | (thread_index() & 31), first = place / size;
  Crew crew = {place - first * size, size};
  if (first >= crews) return true;
  ROLLED for (u32 index = first; index < round.steps(); index += crews) {
    const u32* words = round.step(index, task.link_count);
    u64 start = words[0] * task.chunk_bytes + lane.offset;
    if (start >= task.total_bytes) continue;
    u32 bytes = lesser<u64>(lane.bytes, task.total_bytes - start);
    Step step = {lane.bases, words + 2, words[1] & 0xfff, words[1] >> 12 & 0xfff};
    Arithmetic how = arithmetic(task, Action(words[1] >> 24));
    if (task.wire != kFlagged) run_plain(step, how, bytes, crew);
    else if (!run_flagged(step, how, bytes, crew, {lane.caller, lane.links})) return false;
  }
  return true;
}

// Waits until the link has room for a message and has delivered one, as far as it is asked.
DEVICE bool await(Lane& lane, Link& link, bool room, u32 outstanding, bool message) {
  Pair theirs = lane.caller.descriptor;
  for (Patience patience(lane.caller);;) {
    if (room && has_room(link, outstanding)) room = false;
    if (message && arrived(link, theirs)) {
      if (!agrees(lane.caller, link.peer, theirs)) return false;
      message = false;
    }
    if (!room && !message) return true;
    if (!patience.lasts(link.peer)) return false;
  }
}

// The start of a round on the flagged or slots wire. Flagged data is waited for by its readers.
DEVICE bool open_fifos(Lane& lane, Round round) {
  bool flagged = lane.task.wire == kFlagged;
  FOR_MY_LINKS(i) {
    Link& link = lane.links[i];
    if (!await(lane, link, round.sends(i), (flagged ? kCells : link.depth) - 1, round.receives(i) && !flagged)) return false;
    Base* bases = lane.bases + kFirstLinkBase + 2 * i;
    if (flagged) {
      bases[0] = {lines(link, link.mine, link.received), 2 * position_bytes(lane)};
      bases[1] = {lines(link, link.theirs, link.sent), 2 * position_bytes(lane)};
      if (round.sends(i)) post(link, {lane.caller.descriptor, {}});
    } else {
      bases[0] = {slot(link, link.mine, link.received), position_bytes(lane)};
      bases[1] = {slot(link, link.theirs, link.sent), position_bytes(lane)};
    }
  }
  return true;
}

// On the flagged wire descriptors are checked while the data moves.
DEVICE bool check_descriptors(Lane& lane, Round round) {
  FOR_MY_LINKS(i) if (round.receives(i) && !await(lane, lane.links[i], false, 0, true)) return false;
  return true;
}

DEVICE void retire_message(Link& link) {
  if (wipes(link.received) && link.line_bytes) {
    u8* start = lines(link, link.mine, link.received);
    ROLLED for (u32 at = 0; at < link.line_bytes; at += 16) store_pair((u64*)(start + at), {});
    fence_release();  // the peer's next lines follow the credit, and must not be wiped
  }
  consume(link);
}

DEVICE void close_fifos(Lane& lane, Round round, u32 stride) {
  FOR_MY_LINKS(i) {
    Link& link = lane.links[i];
    if (round.receives(i)) retire_message(link);
    if (!round.sends(i) || lane.task.wire == kFlagged) continue;
    if (round.positions(i)) publish(link);
    post(link, {lane.caller.descriptor, {round.positions(i) * stride, 0}});
  }
}
