// The collectives of one rank in a list.
//
// They run one after the other, each on the lanes that it would have alone. But small calls end sooner when they
// are spread: side by side, each on lanes of its own. All ranks must then spread the same calls, and peers may have
// grouped theirs differently. So lane 0 offers it to all peers, and tells the other lanes what came of that.
#pragma once
#include "collective.h"
#include "flagged.h"

// The bits of `Calls::offer`. In a port, the number of the first call stands above them.
constexpr u32 kOfferBits = 32;

// Whether the peer makes the same offer. One that makes none begins the first call, with a message to every rank.
DEVICE bool hears_offer(const Block& block, const Link& link, u64 offer) {
  bool has_begun = false;
  for (Patience patience(block.caller);;) {
    u64 theirs = load_relaxed((const u64*)(link.mine + kOfferAt));
    if (theirs >> kOfferBits == offer >> kOfferBits || has_begun) return theirs == offer;
    Pair descriptor;
    has_begun = arrived(link, descriptor);
    if (!has_begun && !patience.lasts(link.peer)) return false;
  }
}

// Whether the calls are to be spread. All ranks that made the offer find the same.
DEVICE bool agree_to_spread(Block& block, u32 offer) {
  State* state = block.rank.state;
  u64 number = block.calls + 1;
  if (block.lane == 0) {
    FOR_MY_POSTS(i) {
      store_relaxed((u64*)(block.links[i].theirs + kOfferAt), number << kOfferBits | offer);
      publish(block.links[i]);  // the peer must not see a message before the offer
    }
    FOR_MY_LINKS(i) if (!hears_offer(block, block.links[i], number << kOfferBits | offer)) block.spreads = 0;
    block_barrier();
    if (thread_index() == 0) store_relaxed(&state->verdict, number << 1 | block.spreads);
  } else {
    if (thread_index() == 0) {
      u64 verdict;
      while ((verdict = load_relaxed(&state->verdict)) >> 1 != number && !load_relaxed(&state->closed)) relax();
      if (verdict >> 1 != number) block.failed[1] = 1;
      block.spreads = verdict & 1;
    }
    block_barrier();
  }
  return block.spreads;
}

// Fills the block's shared memory with one trip to device memory. Ends with a barrier.
DEVICE void load_lane(Block& block, const Calls& calls, u32 lane) {
  const Rank& rank = calls.rank;
  if (thread_index() == block.threads - 1) {
    Pair counts = load_pair(&rank.state->lanes[lane].calls);
    block.failed[1] = load_relaxed(&rank.state->closed) != 0;
    block.failed[0] = 0, block.spreads = 1, block.lane = lane, block.rank = rank;
    block.calls = counts.first, block.flagged = counts.second;
    block.caller = caller_of(rank, *(const Task*)(&calls + 1), counts.first);
  }
  const u64* links = (const u64*)(rank.links + lane * rank.link_count);
  FOR_MY_SHARE(i, rank.link_count * sizeof(Link) / 8) ((u64*)block.links)[i] = links[i];
  block_barrier();
}

DEVICE bool run_flagged(Block& block, const u64* list, const Task& task, u64 calls, u32 turn) {
  const Outline& outline = *(const Outline*)(list + task.cut.program);
  Burst burst = {block.rank, task, outline, block.links, block.lane, block.threads, caller_of(block.rank, task, calls), turn};
  return together<0>(block, run_burst(burst, true, block.links[thread_index() % 32]));
}

// Returns false if the call has failed.
DEVICE bool run_task(Block& block, const u64* list, const Task& task, bool spreads, u64 calls) {
  const Cut* cut = spreads ? &task.spread : &task.cut;
  for (bool mapped = !spreads && task.wire == kMapped;; mapped = false, cut = &((const Extras*)(list + task.extras))->fallback) {
    begin_job(block, list, task, *cut, block.lane - (spreads ? task.spread_from : 0), mapped, calls);
    if (!run_job(block)) return false;
    bool is_done = !block.declined;
    block_barrier();
    if (is_done) return true;
  }
}

DEVICE void run_calls(Block& block, const u64* list, const Calls& calls, u32 lane) {
  load_lane(block, calls, lane);
  if (block.failed[1]) return;
  // Nobody may still be reading that word when the wait for a verdict sets it.
  if (calls.offer) block_barrier();
  bool spreads = calls.offer && agree_to_spread(block, calls.offer);
  if (calls.offer && block.failed[1]) return;

  const Task* tasks = (const Task*)(&calls + 1);
  u32 bursts = 0;
  ROLLED for (u32 i = spreads ? ((const u16*)(tasks + calls.count))[lane] : 0; i < calls.count; i++) {
    const Task& task = tasks[i];
    if (spreads && task.spread_from > lane) break;
    if (!spreads && lane >= task.lanes) continue;
    bool ok = !spreads && task.wire == kFlagged ? run_flagged(block, list, task, block.calls + i, block.flagged + bursts++)
                                                : run_task(block, list, task, spreads, block.calls + i);
    if (!ok) return;
  }
  FOR_MY_LINKS(i) keep_counters(block.rank.links[lane * block.rank.link_count + i], block.links[i]);
  if (thread_index() < 32) count_calls(block.rank.state, lane, calls.item.blocks, block.calls + calls.count, block.flagged + bursts);
}
