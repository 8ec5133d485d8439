// `convoke_collective`: runs this block's lane of a schedule on the slots or the mapped wire.
#pragma once
#include "mapped.h"

DEVICE u64 load_element(const u8* at, Type type) {
  u64 bits;
  FOR_NUMBER(type, bits = *(const typename N::Bits*)at)
  return bits;
}

// Copies a task with its program, the part's words `from` up to `to`, to shared memory. Ends with a barrier.
DEVICE void load_task(Lane& lane, const Part& part, u32 from, u32 to) {
  // A warp reads arguments one address at a time, so each takes few. The first ones are busy with the links.
  u32 threads = HEAD(part, threads), me = threads - 1 - thread_index();
  if (me % 8 == 0) ROLLED for (u32 i = me / 8; from + i < to; i += threads / 8) lane.words[i] = part.word(from + i);
  block_barrier();
}

// Fills the block's shared memory with one trip to device memory.
DEVICE void load_lane(Lane& lane, const Part& part) {
  u32 threads = HEAD(part, threads);
  if (thread_index() == threads / 2) {
    State* state = HEAD(part, state);
    u64 calls = state->lanes[part.lane].calls;
    lane.failed[1] = load_relaxed(&state->closed) != 0;
    lane.failed[0] = lane.declined = 0;
    lane.caller = part.caller(calls);
  }
  ROLLED for (u32 i = thread_index(); i < HEAD(part, link_count) * sizeof(Link) / 8; i += threads)
    ((u64*)lane.links)[i] = ((const u64*)part.links())[i];
  load_task(lane, part, 0, FIELD(part, Task, fallback_word));
}

// Readies the bases of the rank's own memory. The block's last thread does it, while the first ones wait.
DEVICE void open_buffers(Lane& lane, u32 index, Slice slice) {
  const Task& task = lane.task;
  if (thread_index() != task.head.threads - 1) return;
  lane.bases[0] = {task.head.input + slice.offset, task.head.chunk_bytes};
  lane.bases[1] = {task.head.output + slice.offset, task.head.chunk_bytes};
  lane.bases[2] = {task.bias + slice.offset, task.head.chunk_bytes};
  lane.bases[kScratchBase] = {task.scratch + (u64)index * task.scratch_bytes, slice.stride()};
  lane.skewed = 0;
}

DEVICE bool run_round(Lane& lane, u32 index, Round round, Slice slice) {
  bool mapped = lane.task.mapped;
  open_buffers(lane, index, slice);
  bool ok = together<0>(lane, mapped ? open_mapping(lane, slice) : open_fifos(lane, round, slice));
  if (ok && round.steps() && !(mapped && lane.declined)) {
    resolve(lane, round);
    run_steps(lane, round, slice);
  }
  block_barrier();
  if (!mapped) {
    if (ok) close_fifos(lane, round, slice);
    return ok;
  }
  if (together<1>(lane, close_mapping(lane, ok))) return true;
  if (thread_index() == 0) await_verdict(lane);
  return false;
}

// Runs the task in shared memory: every round, once per slice. Returns false if the call has failed.
DEVICE bool run_task(Lane& lane, u32 index) {
  Task& task = lane.task;
  const Head& head = task.head;
  if (task.scalar_is_address && thread_index() == 0)
    task.scalar = load_element((const u8*)task.scalar, Type(head.shape >> 4 & 15));
  u64 done = 0;
  do {
    u64 offset = index * head.share_bytes + done;
    u64 left = offset < head.chunk_bytes ? lesser(head.share_bytes - done, head.chunk_bytes - offset) : 0;
    Slice slice = {offset, (u32)lesser<u64>(left, task.slice_bytes)};
    const u32* program = task.program ? task.program : (const u32*)(&task + 1);
    for (Round round = {program, head.link_count}; round.words < program + task.program_words; round.words = round.end())
      if (!run_round(lane, index, round, slice)) return false;
  } while ((done += task.slice_bytes) < head.share_bytes && !(task.mapped && lane.declined));
  return true;
}

DEVICE void run_collective(Lane& lane, const Arguments& arguments) {
  Part part = Part::find(arguments);
  load_lane(lane, part);
  if (lane.failed[1]) return part.leave();
  if (thread_index() >= HEAD(part, threads) - 32) part.count_call(lane.caller.descriptor.second >> 32, thread_index() % 32, 32);
  while (run_task(lane, part.lane)) {
    if (!(lane.task.mapped && lane.declined)) {
      FOR_MY_LINKS(i) keep_counters(part.links()[i], lane.links[i]);
      break;
    }
    block_barrier();
    load_task(lane, part, FIELD(part, Task, fallback_word), HEAD(part, words));
  }
  part.leave();
}
