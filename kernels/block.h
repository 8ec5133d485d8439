// The shared memory of a block of the collective kernel, and how its threads divide small jobs.
#pragma once
#include "link.h"

// A longer list stays in pinned memory.
constexpr u32 kListWords = 2048;
// The strands that a block minds at once. No block has fewer threads.
constexpr u32 kMaxStrands = 64;

// Where a kind of operand starts in the current slice, and how far apart its indices lie.
struct alignas(16) Base {
  u8* start;
  u64 stride;
};

// The collective that the block is running on plain memory.
struct Job {
  u8 *input, *output, *bias;
  u64 scalar, total_bytes;
  Cut cut;
  const Program* program;
  const Extras* extras;
  u32 share;  // which share of every chunk is this block's
  u32 shape, mapped, spreads;
};

// One lane of one route.
struct Strand {
  const Route* route;
  u8* move[2];  // from, to
  u32 lane;
  u32 bytes, slots;  // to move this turn; no slots while it waits
  u32 is_open;
};

struct Block {
  u64 list[kListWords];
  Link links[kMaxLinks];
  union {
    struct {
      Base bases[kFirstLinkBase + kLinkBases * kMaxLinks];
      u8* operands[kMaxOperands];
      u32 posted[kMaxLinks];       // `Link::sent`, as the posting threads count it
      u64 sent_before[kMaxLinks];  // the same, when the job began
    } round;
    Strand strands[kMaxStrands];
  };
  Rank rank;
  Job job;
  Caller caller;
  u64 calls, flagged;  // the lane's counts when the item began
  // Where the block is in its list. In registers these would be spilled, and a fence drops spills from the cache.
  const u64 *words, *item, *states;
  u32 lane;
  u32 offer;   // `Calls::offer`, while its outcome is not known; else 0
  u32 skewed;  // nonzero if some operand of the round is not at the start of a sector
  u32 failed[3], declined, spreads;  // `declined`: the job is given up, to be run in another way
};

#define FOR_MY_SHARE(i, count) ROLLED for (u32 i = thread_index(); i < (count); i += kThreads)
#define FOR_LINKS_FROM(i, first) ROLLED for (u32 i = first; i < block.rank.link_count; i = kThreads < kMaxLinks ? i + kThreads : ~0u)
// The first threads wait on links and the last ones post to them, so that a fence holds up no poll.
#define FOR_MY_LINKS(i) FOR_LINKS_FROM(i, thread_index())
#define FOR_MY_POSTS(i) FOR_LINKS_FROM(i, kThreads - 1 - thread_index())

// A barrier that all threads leave with the same answer: whether all were `ok`. Calls take turns with
// `Vote`, or have another barrier between them, so that nobody writes a word that a slower thread has yet to read.
template <u32 Vote> DEVICE bool together(Block& block, bool ok) {
  if (!ok) block.failed[Vote] = 1;
  block_barrier();
  return !block.failed[Vote];
}
