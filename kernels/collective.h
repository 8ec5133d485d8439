// One block's lane of one collective on the slots or the mapped wire.
#pragma once
#include "mapped.h"
#include "offer.h"

DEVICE u64 load_element(const u8* at, Type type) {
  u64 bits;
  FOR_NUMBER(type, bits = *(const typename N::Bits*)at)
  return bits;
}

DEVICE Offer offer_of(const Block& block) { return {block.calls, block.offer, block.lane}; }

// A lane does not wait for the outcome of its offer. It fills its slots with the first round of its first call, and asks
// only before it posts them. Such a round writes nothing to an output that the call would not write in any case.
//
// This sets `Block::spreads`. It also publishes the block's writes, after a barrier behind them. Another barrier must
// follow before `Block::offer` or `Block::declined` is read.
DEVICE void settle_offer(Block& block) {
  FOR_MY_POSTS(i) publish(block.links[i]);
  FOR_MY_LINKS(i) if (!hears_offer(block.caller, offer_of(block), block.links[i], block.failed[1])) block.spreads = 0;
  block_barrier();
  if (thread_index() != 0) return;
  if (block.lane == 0 && !block.failed[1]) give_verdict(block.rank.state, offer_of(block), block.spreads);
  block.offer = 0, block.declined = !block.spreads;
}

// Makes `task` the block's job, after a barrier behind the last one. Ends with a barrier.
DEVICE void begin_job(Block& block, const Task& task, const Cut& cut, u32 share, bool mapped, bool spreads, u64 calls) {
  FOR_MY_POSTS(i) block.round.posted[i] = block.links[i].sent;
  FOR_MY_LINKS(i) block.round.sent_before[i] = block.links[i].sent;
  if (thread_index() == 0) block.caller = caller_of(block.rank, task, calls), block.declined = 0;
  if (thread_index() == kThreads / 2) {
    const Extras* extras = (const Extras*)(block.words + task.extras);
    const Program* program = (const Program*)(block.words + cut.program);
    Cut copy = {cut.chunk_bytes, cut.share_bytes, cut.slice_bytes, 0};
    block.job = {task.input, task.output, nullptr, 0, task.total_bytes, copy, program, extras, share, task.shape, mapped, spreads};
    if (task.extras) {
      block.job.bias = extras->bias;
      block.job.scalar = extras->scalar_is_address ? load_element((const u8*)extras->scalar, Type(task.shape >> 4 & 15)) : extras->scalar;
    }
  }
  block_barrier();
}

DEVICE bool run_round(Block& block, Round round, Slice slice) {
  bool mapped = block.job.mapped;
  open_buffers(block, slice);
  // Addresses in slots are known before the wait, but those in peers' buffers come with their messages.
  if (!mapped) open_fifos(block, round, slice);
  bool ok = together<0>(block, !mapped || open_mapping(block, slice));
  bool has_offer = block.offer, works = round.steps() && !block.declined;
  if (ok && works) resolve(block, round);
  ok = together<2>(block, ok && (mapped || await_fifos(block, round)));
  if (ok && works) run_steps<false>(block, round, slice);
  if (ok && works && round.has_quantised()) run_steps<true>(block, round, slice);
  block_barrier();
  if (!mapped) {
    if (ok && has_offer) settle_offer(block);
    if (ok && (!has_offer || block.spreads)) close_fifos(block, round, slice, has_offer);
    if (has_offer) block_barrier();
    return ok;
  }
  if (together<1>(block, close_mapping(block, ok))) return true;
  if (thread_index() == 0) await_verdict(block);
  return false;
}

// Runs every round once per slice. A round with a delay works that many slices behind the first.
// Returns false if the call has failed.
DEVICE bool run_job(Block& block) {
  const Job& job = block.job;
  const Cut& cut = job.cut;
  u64 lead = 0;
  do {
    const u32* words = (const u32*)(job.program + 1);
    for (Round round = {words, block.rank.link_count}; round.words < words + job.program->words; round.words = round.end()) {
      // Before its first slice this wraps around. Even an empty share has one slice.
      u64 done = lead - (u64)round.delay() * cut.slice_bytes;
      if (done != 0 && done >= cut.share_bytes) continue;
      u64 offset = job.share * cut.share_bytes + done;
      u64 left = offset < cut.chunk_bytes ? lesser(cut.share_bytes - done, cut.chunk_bytes - offset) : 0;
      if (!run_round(block, round, {offset, (u32)lesser<u64>(left, cut.slice_bytes)})) return false;
      if (block.declined) return true;
    }
    lead += cut.slice_bytes;
  } while (lead < (cut.share_bytes ? cut.share_bytes : 1) + (u64)job.program->lag * cut.slice_bytes);
  // A schedule hears from every rank that it sends to.
  FOR_MY_LINKS(i) if (block.links[i].sent != block.round.sent_before[i]) infer_credit(block.links[i], block.round.sent_before[i]);
  return true;
}
