// `convoke_collective`: finds this block's task and lane, and runs the schedule.
#pragma once
#include "mapped.h"

// Reads a field of the task at word `at`. Only indexing keeps the arguments out of local memory.
#define TASK_WORD(field) arguments.word[at + __builtin_offsetof(Task, field) / 8]

DEVICE u64 load_element(const u8* at, Type type) {
  u64 bits;
  FOR_NUMBER(type, bits = load<typename N::Bits>(at))
  return bits;
}

// Fills the block's shared memory with one trip to device memory. Returns the lane's number.
DEVICE u32 load_lane(Lane& lane, const Arguments& arguments) {
  u32 index = block_index(), at = 0;
  for (u32 lanes; lanes = TASK_WORD(lanes) >> 32, index >= lanes; index -= lanes) at += (u32)TASK_WORD(words);
  u32 threads = TASK_WORD(threads) >> 32, link_count = (u32)TASK_WORD(link_count);

  const u64* links = (const u64*)((const Link*)TASK_WORD(links) + index * link_count);
  ROLLED for (u32 i = thread_index(); i < link_count * sizeof(Link) / 8; i += threads) ((u64*)lane.links)[i] = links[i];
  // The other two jobs go to the block's far end, so that all three overlap.
  u32 from_end = threads - 1 - thread_index();
  if (from_end == threads / 2) {
    State* state = (State*)TASK_WORD(state);
    u64 sequence = state->sequence[index];
    lane.failed[0] = 0;
    lane.failed[1] = load_relaxed(&state->closed) != 0;
    lane.caller = {state, (Status*)TASK_WORD(status), {TASK_WORD(count), (sequence & 0xffffff) << 32 | (u32)TASK_WORD(shape)}};
    state->sequence[index] = sequence + 1;
  }
  ROLLED for (u32 i = from_end; i < (u32)TASK_WORD(words); i += threads) lane.words[i] = arguments.word[at + i];
  block_barrier();
  return index;
}

// Every thread that reads these before the next barrier writes them too, with the same values.
DEVICE void enter_slice(Lane& lane, u32 index, u64 done) {
  const Task& task = lane.task;
  if (thread_index() != 0 && thread_index() >= task.link_count) return;
  u64 offset = index * task.share_bytes + done;
  u64 left = offset < task.chunk_bytes ? lesser(task.share_bytes - done, task.chunk_bytes - offset) : 0;
  lane.offset = offset;
  lane.bytes = lesser<u64>(left, task.slice_bytes);
  if (thread_index() != 0) return;
  UNROLLED for (u32 i = 0; i < kScratchBase; i++) lane.bases[i] = {task.buffers[i] + offset, task.chunk_bytes};
  lane.bases[kScratchBase] = {task.scratch + (u64)index * task.scratch_bytes, position_bytes(lane)};
}

DEVICE bool run_round(Lane& lane, Round round) {
  bool mapped = lane.task.wire == kMapped;
  bool ok = together<0>(lane, mapped ? open_mapping(lane) : open_fifos(lane, round));
  u32 stride = position_bytes(lane);  // a faster thread may be in the next slice by the time it is needed
  if (ok) ok = together<1>(lane, (lane.task.wire != kFlagged || check_descriptors(lane, round)) && run_steps(lane, round));
  if (!mapped) {
    if (ok) close_fifos(lane, round, stride);
    return ok;
  }
  bool closed = close_mapping(lane, ok);
  if (ok && together<0>(lane, closed) && together<1>(lane, true)) return true;
  if (thread_index() == 0) await_verdict(lane);
  return false;
}

DEVICE void run_lane(Lane& lane, u32 index) {
  Task& task = lane.task;
  if (task.scalar_is_address && thread_index() == 0) task.scalar = load_element((u8*)task.scalar, Type(task.shape >> 4 & 15));
  const u32* program = task.program ? task.program : (const u32*)(&task + 1);
  u64 done = 0;
  do {
    enter_slice(lane, index, done);
    for (Round round = {program}; round.words < program + task.program_words; round.words += round.length())
      if (!run_round(lane, round)) return;
  } while ((done += task.slice_bytes) < task.share_bytes);

  // Lanes that sat this call out count it too, so that all of a rank's lanes give a call the same number.
  if (index == 0) {
    u64 next = (lane.caller.descriptor.second >> 32) + 1;
    ROLLED for (u32 i = task.lanes + thread_index(); i < kMaxLanes; i += task.threads) task.state->sequence[i] = next;
  }
  FOR_MY_LINKS(i) {
    Link& kept = task.links[index * task.link_count + i];
    kept.sent = lane.links[i].sent, kept.received = lane.links[i].received, kept.credit = lane.links[i].credit;
  }
}

DEVICE void run_collective(Lane& lane, const Arguments& arguments) {
  u32 index = load_lane(lane, arguments);
  if (!lane.failed[1]) run_lane(lane, index);
  if (!lane.task.counted) return;
  block_barrier();
  if (thread_index() == 0) count_finished(lane.task.state);
}
