// The two barriers of the mapped wire. Every link takes part.
//
// The first message carries a rank's addresses and is also its claim on the peer's; the second lets go,
// and says whether the rank did its share. A rank that fails withdraws its buffers. Claim and withdrawal
// are each a store, a full fence, then a load of the other, so either the peer sees the withdrawal and
// keeps off, or the rank sees the claim and stays until the peer has let go.
//
// A rank whose buffers its peers cannot reach declines. All see that, do nothing between the barriers, and go on
// to the same call on slots.
#pragma once
#include "lane.h"

DEVICE bool has_withdrawn(const Link& link) { return load_relaxed((u64*)(link.mine + kWithdrawnAt)); }

// The first link whose peer has withdrawn, or the number of links.
DEVICE u32 first_withdrawn(const Lane& lane) {
  u32 i = 0;
  while (i < lane.task.head.link_count && !has_withdrawn(lane.links[i])) i++;
  return i;
}

// What a rank sends in place of an address that its peers cannot reach.
constexpr u64 kDeclined = (1ull << 56) - 1;

DEVICE Pair addresses_for(const Task& task, u32 link) {
  if (task.declines) return {kDeclined, kDeclined};
  return {(u64)task.head.input + (task.shifts[0] ? task.shifts[0][link] : 0),
          (u64)task.head.output + (task.shifts[1] ? task.shifts[1][link] : 0)};
}

DEVICE bool open_mapping(Lane& lane, Slice slice) {
  const Task& task = lane.task;
  bool ok = true;
  FOR_MY_LINKS(i) {
    // Posts even without room: that is a failure, after which the FIFO carries nothing of value.
    ok &= await(lane.caller, lane.links[i], true, kCells - 2, false);
    post(lane.links[i], {lane.caller.descriptor, addresses_for(task, i)});
  }
  FOR_MY_LINKS(i) {
    Link& link = lane.links[i];
    fence_full();
    ok &= !has_withdrawn(link);
    Header header;
    // A peer that has withdrawn waits for us to let go, even while we wait for another.
    for (Patience patience(lane.caller); ok && !arrived(link, header);)
      ok = patience.spins() || (patience.looks(link.peer) && first_withdrawn(lane) == task.head.link_count);
    if (!ok || !agrees(lane.caller, link.peer, header.descriptor)) return false;
    if (task.declines || header.extra.first == kDeclined) lane.declined = 1;
    lane.bases[kFirstLinkBase + 2 * i] = {(u8*)header.extra.first + slice.offset, task.head.chunk_bytes};
    lane.bases[kFirstLinkBase + 2 * i + 1] = {(u8*)header.extra.second + slice.offset, task.head.chunk_bytes};
  }
  return ok;
}

// `worked` is the same for all threads. Returns whether all of this thread's peers did their share too.
DEVICE bool close_mapping(Lane& lane, bool worked) {
  FOR_MY_LINKS(i) {
    Link& link = lane.links[i];
    if (!worked) {
      store_relaxed((u64*)(link.theirs + kWithdrawnAt), 1);
      fence_full();
    }
    publish(link);
    post(link, {lane.caller.descriptor, {worked, 0}});
  }
  bool ok = worked;
  FOR_MY_LINKS(i) {
    Link& link = lane.links[i];
    Header header;
    bool claimed = worked || (arrived(link, header.descriptor) && same(header.descriptor, lane.caller.descriptor));
    if (!claimed) continue;
    consume(link);
    for (Patience patience(lane.caller); !arrived(link, header);)
      if (!patience.lasts(link.peer, kAbandon)) return false;
    consume(link);
    ok &= header.extra.first != 0;
  }
  return ok;
}

// A rank that gives up because a peer did must not release its stream before the host knows why. It waits
// for that peer like for any other, until the service proxy ends the wait.
DEVICE void await_verdict(Lane& lane) {
  u32 i = first_withdrawn(lane);
  if (i == lane.task.head.link_count) return;
  for (Patience patience(lane.caller); patience.lasts(lane.links[i].peer);) {}
}
