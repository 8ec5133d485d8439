// One round of a schedule on plain memory, for one slice of a block's share.
//
// A few threads wait on the links, then all move data, and then a few post. Barriers stand between these.
#pragma once
#include "block.h"
#include "offer.h"
#include "quantised.h"

// The bytes at `offset` in every chunk.
struct Slice {
  u64 offset;
  u32 bytes;

  // The distance between the positions of a message, and between scratch places.
  METHOD u32 stride() const { return (bytes + 15) & ~15u; }

  // The same on a link with these `duties`.
  METHOD u32 stride(u32 duties, const Job& job) const {
    return duties & kCarriesQuantised ? quantised_stride(bytes, Type(job.shape >> 4 & 15)) : stride();
  }
};

struct Round {
  const u32* words;
  u32 links;

  METHOD u32 steps() const { return words[0] & 0xfff; }
  METHOD u32 operands() const { return words[0] >> 12 & 0xfff; }
  METHOD u32 delay() const { return words[0] >> 24 & 0x7f; }
  METHOD bool has_quantised() const { return words[0] & kHasQuantised; }
  METHOD WarpGroups warp_groups() const { return WarpGroups::of(words[1]); }
  METHOD u32 duties(u32 link) const { return words[2 + link]; }
  METHOD const u32* step(u32 index) const { return words + 2 + links + 2 * index; }
  METHOD const u32* end() const { return step(steps()) + operands(); }
};

// Readies the bases of the rank's own memory. A thread in the middle does it, while others wait and post.
DEVICE void open_buffers(Block& block, Slice slice) {
  if (thread_index() != kThreads / 2) return;
  const Job& job = block.job;
  Base* bases = block.round.bases;
  bases[kInputBase] = {job.input + slice.offset, job.cut.chunk_bytes};
  bases[kOutputBase] = {job.output + slice.offset, job.cut.chunk_bytes};
  bases[kBiasBase] = {job.bias + slice.offset, job.cut.chunk_bytes};
  bases[kScratchBase] = {block.rank.scratch + (u64)block.lane * block.rank.scratch_bytes, slice.stride()};
  block.skewed = 0;
}

// Turns the round's operands into addresses, once for all threads. The last ones do it, since the first ones wait.
DEVICE void resolve(Block& block, Round round) {
  const u32* operands = round.step(round.steps());
  ROLLED for (u32 i = kThreads - 1 - thread_index(); i < round.operands(); i += kThreads) {
    Base base = block.round.bases[operands[i] & kBaseMask];
    u8* address = block.round.operands[i] = base.start + (operands[i] >> 16) * base.stride;
    if ((u64)address % kSectorBytes) block.skewed = 1;
  }
}

// The steps of a round run side by side, each on a warp group of its own if there are enough. This runs either those with
// operands in int8, or the others. In one loop, the two would leave the compiler too few registers for plain sums.
template <bool Quantised> DEVICE void run_steps(Block& block, Round round, Slice slice) {
  const Job& job = block.job;
  WarpGroup group;
  u32 groups = round.warp_groups().count, index = round.warp_groups().assign(thread_index(), group);
  if (index >= groups) return;
  ROLLED for (; index < round.steps(); index += groups) {
    u32 where = round.step(index)[0], what = round.step(index)[1];
    u64 start = (where & 0xffff) * job.cut.chunk_bytes + slice.offset;
    if (start >= job.total_bytes || bool(where & kHasQuantised) != Quantised) continue;
    u32 bytes = lesser<u64>(slice.bytes, job.total_bytes - start);
    u8* const* operands = block.round.operands + (where >> 16 & 0x7fff);
    Step step = {operands, operands + (what & 0xff), what & 0xff, what >> 8 & 0xff, block.skewed != 0};
    Arithmetic how = arithmetic(job.shape, block.rank.ranks, Action(what >> 16));
    if constexpr (Quantised)
      run_quantised(round.step(round.steps()) + (where >> 16 & 0x7fff), operands, step.sources, step.targets, how.type,
                    step.sources > 1 ? how.divisor : 0, bytes, blocks_in(slice.bytes, how.type), group.member, group.size);
    else if (what >> 16 == kScale) FOR_NUMBER(how.type, scale<N>(step, job.scalar, bytes, group))
    else if (step.sources == 1 && how.divisor <= 1) copy(step, bytes, group);
    else FOR_NUMBER(how.type, reduce<N>(step, how, bytes, group))
  }
}

DEVICE void open_fifos(Block& block, Round round, Slice slice) {
  FOR_MY_LINKS(i) {
    Link& link = block.links[i];
    Base* bases = block.round.bases + kFirstLinkBase + kLinkBases * i;
    u32 stride = slice.stride(round.duties(i), block.job);
    bases[0] = {link.incoming + slot_offset(link, link.received), stride};
    bases[1] = {link.outgoing + slot_offset(link, link.sent), stride};
    bases[2] = {link.outbox + slot_offset(link, link.received), 0};
    // Only ranks in lockstep have outboxes, and all their links are at the same message.
    if (i == 0) block.round.bases[kOutboxBase] = {block.rank.outbox + block.lane * block.rank.outbox_bytes + slot_offset(link, link.sent), 0};
  }
}

DEVICE bool await_fifos(Block& block, Round round) {
  FOR_MY_LINKS(i) {
    Link& link = block.links[i];
    u32 duties = round.duties(i);
    if (!await(block.caller, link, duties & kAwaitRoom, link.depth - 1, duties & kAwaitMessage)) return false;
  }
  return true;
}

DEVICE void close_fifos(Block& block, Round round, Slice slice, bool is_published) {
  FOR_MY_POSTS(i) {
    u32 duties = round.duties(i);
    if (duties & kPublish && !is_published) publish(block.links[i]);
    Pair extra = {(duties >> 16) * slice.stride(duties, block.job), block.job.spreads ? kSpreads : 0};
    if (duties & kPost) write_header(block.links[i], block.round.posted[i]++, {block.caller.descriptor, extra});
  }
  FOR_MY_LINKS(i) {
    u32 duties = round.duties(i);
    if (duties & kConsume) consume(block.links[i]);
    if (duties & kPost) block.links[i].sent++;
  }
}
