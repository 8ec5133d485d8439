// The two barriers of the mapped wire. Every link takes part.
//
// The first message carries a rank's addresses and is also its claim on the peer's; the second lets go,
// and says whether the rank did its share. A rank that fails withdraws its buffers. Claim and withdrawal
// are each a store, a full fence, then a load of the other, so either the peer sees the withdrawal and
// keeps off, or the rank sees the claim and stays until the peer has let go.
#pragma once
#include "lane.h"

DEVICE bool has_withdrawn(const Link& link) { return load_relaxed((u64*)(link.mine + kWithdrawnAt)); }

// The first link whose peer has withdrawn, or the number of links.
DEVICE u32 first_withdrawn(const Lane& lane) {
  u32 i = 0;
  while (i < lane.task.link_count && !has_withdrawn(lane.links[i])) i++;
  return i;
}

DEVICE bool open_mapping(Lane& lane) {
  const Task& task = lane.task;
  bool ok = true;
  FOR_MY_LINKS(i) {
    // Posts even without room: that is a failure, after which the FIFO carries nothing of value.
    ok &= await(lane, lane.links[i], true, kCells - 2, false);
    post(lane.links[i], {lane.caller.descriptor, {(u64)task.buffers[0], (u64)task.buffers[1]}});
  }
  FOR_MY_LINKS(i) {
    Link& link = lane.links[i];
    fence_full();
    ok &= !has_withdrawn(link);
    Header header;
    // A peer that has withdrawn waits for us to let go, even while we wait for another.
    for (Patience patience(lane.caller); ok && !arrived(link, header);)
      ok = patience.lasts(link.peer) && !(patience.has_looked() && first_withdrawn(lane) < task.link_count);
    if (!ok || !agrees(lane.caller, link.peer, header.descriptor)) return false;
    lane.bases[kFirstLinkBase + 2 * i] = {(u8*)header.extra.first + lane.offset, task.chunk_bytes};
    lane.bases[kFirstLinkBase + 2 * i + 1] = {(u8*)header.extra.second + lane.offset, task.chunk_bytes};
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
    retire_message(link);
    for (Patience patience(lane.caller); !arrived(link, header);)
      if (!patience.lasts(link.peer, kAbandon)) return false;
    retire_message(link);
    ok &= header.extra.first != 0;
  }
  return ok;
}

// A rank that gives up because a peer did must not release its stream before the host knows why. It waits
// for that peer like for any other, until the service proxy ends the wait.
DEVICE void await_verdict(Lane& lane) {
  u32 i = first_withdrawn(lane);
  if (i == lane.task.link_count) return;
  for (Patience patience(lane.caller); patience.lasts(lane.links[i].peer);) {}
}
