// One rank's part of a collective's launch, read straight from the kernel's arguments.
#pragma once
#include "link.h"

// A field of the part's task. Only indexing keeps the arguments out of local memory, so no pointer is taken.
#define FIELD(part, Task, field) \
  (part).template read<decltype(((Task*)nullptr)->field)>(__builtin_offsetof(Task, field))
#define HEAD(part, field) FIELD(part, Head, field)

struct Part {
  const Arguments& arguments;
  u32 at, lane;

  // The part, and the lane in it, that are this block's.
  DEVICE Part find(const Arguments& arguments) {
    Part part = {arguments, 0, block_index()};
    ROLLED for (; part.lane >= HEAD(part, lanes); part.at += HEAD(part, words)) part.lane -= HEAD(part, lanes);
    return part;
  }

  METHOD u64 word(u32 index) const { return opaque((arguments.word + at)[index]); }
  template <class T> METHOD T read(u32 offset) const { return (T)(word(offset / 8) >> offset % 8 * 8); }

  METHOD Link* links() const { return HEAD(*this, links) + lane * HEAD(*this, link_count); }

  // `calls` is how many collectives the rank has made before this one.
  METHOD Caller caller(u64 calls) const {
    return {HEAD(*this, state), HEAD(*this, status), {HEAD(*this, count), (calls & 0xffffff) << 32 | HEAD(*this, shape)}};
  }

  // Counts the call, once all threads have read `calls`. Lane 0 also counts it for the lanes that sit it out,
  // so that all of a rank's lanes give a call the same number.
  METHOD void count_call(u64 calls, u32 member, u32 members) const {
    State* state = HEAD(*this, state);
    if (member == 0) state->lanes[lane].calls = calls + 1;
    if (lane == 0) ROLLED for (u32 i = HEAD(*this, lanes) + member; i < kMaxLanes; i += members) state->lanes[i].calls = calls + 1;
  }

  // All threads end with this.
  METHOD void leave() const {
    if (!HEAD(*this, counted)) return;
    block_barrier();
    if (thread_index() == 0) count_finished(HEAD(*this, state));
  }
};

DEVICE void keep_counters(Link& kept, const Link& link) {
  kept.sent = link.sent, kept.received = link.received, kept.credit = link.credit;
}
