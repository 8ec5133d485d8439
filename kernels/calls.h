// The collectives of one rank in a list.
//
// They run one after the other, each on the lanes that it would have alone. But small calls end sooner when they
// are spread, if all ranks agree on that: see offer.h.
#pragma once
#include "collective.h"
#include "flagged.h"

// Fills the block's shared memory with one trip to device memory. Ends with a barrier.
DEVICE void load_lane(Block& block, const Calls& calls, u32 lane, Replay replay, u64 abort) {
  const Rank& rank = calls.rank;
  if (thread_index() == kThreads - 1) {
    Pair counts = load_pair(&rank.state->lanes[lane].calls);
    block.failed[1] = check_closed(rank.state, replay, abort);
    block.failed[0] = block.failed[2] = 0, block.spreads = 1, block.lane = lane, block.rank = rank;
    block.calls = counts.first, block.flagged = counts.second;
    block.offer = calls.offer;
    block.caller = caller_of(rank, *(const Task*)(&calls + 1), counts.first);
  }
  const u64* links = (const u64*)(rank.links + lane * rank.link_count);
  FOR_MY_SHARE(i, rank.link_count * sizeof(Link) / 8) ((u64*)block.links)[i] = links[i];
  block_barrier();
}

DEVICE const Calls& calls_of(const Block& block) { return *(const Calls*)block.item; }
DEVICE const Task* tasks_of(const Block& block) { return (const Task*)(&calls_of(block) + 1); }

DEVICE bool run_flagged(Block& block, const Task& task, u64 calls, u32 turn) {
  const Outline& outline = *(const Outline*)(block.words + task.cut.program);
  FlaggedCall call = {task.input, task.output, (u32)task.count, task.shape};
  FlaggedCut cut = {(u32)task.total_bytes, (u32)task.cut.chunk_bytes, (u32)task.cut.share_bytes, task.shift, 0, task.lanes, task.messages, outline};
  Burst burst = {block.rank, call, cut, block.links, block.lane, kThreads, caller_of(block.rank, task, calls), turn};
  Link link = block.links[thread_index() % 32];
  return together<0>(block, run_burst(burst, true, false, link));
}

// Returns false if the call has failed. A spread call may turn out to have been begun in vain.
DEVICE bool run_task(Block& block, u32 index, bool spreads) {
  for (bool has_declined = false;; has_declined = true) {
    const Task& task = tasks_of(block)[index];
    const Cut& cut = spreads ? task.spread : has_declined ? ((const Extras*)(block.words + task.extras))->fallback : task.cut;
    bool mapped = !spreads && !has_declined && task.wire == kMapped;
    begin_job(block, task, cut, block.lane - (spreads ? task.spread_from : 0), mapped, spreads, block.calls + index);
    if (!run_job(block)) return false;
    bool is_done = !block.declined || spreads;
    block_barrier();
    if (is_done) return true;
  }
}

DEVICE void run_calls(Block& block, const Calls& calls, u32 lane) {
  bool spreads = calls.offer;
  u32 bursts = 0, i = spreads ? ((const u16*)(tasks_of(block) + calls.count))[lane] : 0;
  if (spreads) FOR_MY_POSTS(i) make_offer(offer_of(block), block.links[i]);
  if (spreads && i == calls.count) block_barrier(), settle_offer(block), block_barrier();

  ROLLED for (;; i++) {
    if (spreads && block.failed[1]) return;
    if (spreads && !block.spreads) spreads = false, i = 0;
    const Task& task = tasks_of(block)[i];
    if (i == calls_of(block).count || (spreads && task.spread_from > block.lane)) break;
    if (!spreads && block.lane >= task.lanes) continue;
    bool is_burst = !spreads && task.wire == kFlagged;
    if (!(is_burst ? run_flagged(block, task, block.calls + i, block.flagged + bursts++) : run_task(block, i, spreads))) return;
  }
  // The last warp counts while the first ones store their links.
  FOR_MY_LINKS(i) keep_counters(block.rank.links[block.lane * block.rank.link_count + i], block.links[i]);
  if (u32 member = kThreads - 1 - thread_index(); member < 32)
    count_calls(block.rank.state, block.lane, calls_of(block).item.blocks, block.calls + calls_of(block).count, block.flagged + bursts, member);
}
