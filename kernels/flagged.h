// The flagged wire: a small collective, in as few instructions as will do. A lone warp runs about 400 of
// them in a microsecond, so the host has decoded the schedule, and no thread hands anything to another.
//
// In every call the first warp trades headers with all peers. That checks their descriptors, and shows that they have
// left the call before, so the next call's lines are free without any credit.
#pragma once
#include "line_reduce.h"
#include "offer.h"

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

// The fence puts these stores before our next call's header. The peer's next lines here depend on its having read that.
OUTLINED void wipe(const Link* links, u32 link_count, u32 from, u32 bytes, u32 threads) {
  ROLLED for (u32 i = 0; i < link_count; i++)
    ROLLED for (u32 at = thread_index() * 16; at < bytes; at += threads * 16) store_pair((u64*)(links[i].mine + from + at), {});
  fence_release();
}

// Runs the call if the rank is `open`. Each of the first threads minds a `link`, and also leaves its counters in the
// burst's. Returns whether this thread's part went well.
DEVICE bool run_burst(const Burst& burst, bool open, bool spreads, Link& link) {
  bool minds_link = thread_index() < burst.rank.link_count, ok = open;
  if (ok && burst.moves()) burst.is_deep() ? push<kDeepStripe>(burst) : push<1>(burst);
  if (ok && minds_link && (ok = await(burst.caller, link, true, kCells - 1, false)))
    post(link, {burst.caller.descriptor, {0, spreads ? kSpreads : 0}});
  // In place, what follows writes what the pushes read.
  block_barrier();
  // The header comes before the lines, which a peer that makes another call may never send.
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
