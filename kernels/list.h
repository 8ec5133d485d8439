// `convoke_collective`: all that a group has for the ranks of one GPU, as a list of items.
#pragma once
#include "calls.h"
#include "transfer.h"

// Where the block finds the list. Ends with a barrier.
DEVICE const u64* load_list(Block& block, const ListLaunch& launch, const Arguments& arguments) {
  u32 me = thread_index();
  if (me == 0) block.threads = launch.threads;
  if (!launch.pinned) {
    // A warp reads arguments one address at a time, so each takes few.
    if (me % 8 == 0)
      ROLLED for (u32 i = me / 8; i < launch.words; i += launch.threads / 8) block.list[i] = opaque(arguments.word[sizeof launch / 8 + i]);
  } else if (launch.words <= kListWords) {
    ROLLED for (u32 i = 2 * me; i < launch.words; i += 2 * launch.threads) {
      Pair words = load_pair(launch.pinned + i);
      block.list[i] = words.first, block.list[i + 1] = words.second;
    }
  }
  block_barrier();
  return launch.words <= kListWords ? block.list : launch.pinned;
}

DEVICE void run_list(Block& block, const Arguments& arguments) {
  const ListLaunch launch = leading<ListLaunch>(arguments);
  const u64 *list = load_list(block, launch, arguments), *states = list + launch.words - launch.counted;
  ROLLED for (const u64* at = list + launch.first_item; at < states; at += ((const Item*)at)->words) {
    const Item& item = *(const Item*)at;
    u32 index = block_index() - item.first_block;
    if (index >= item.blocks) continue;
    if (item.has_transfers) run_transfers(block, *(const Transfers*)at, index);
    else run_calls(block, list, *(const Calls*)at, index);
    block_barrier();
  }
  if (launch.pinned) block_barrier();
  if (thread_index() != 0) return;
  // The host may reuse the list as soon as it sees the last of these words, and free it once all blocks are counted.
  ROLLED for (u32 i = 0; i < launch.counted; i++) block.round.operands[i] = (u8*)states[i];
  if (launch.pinned) {
    fence_release();
    store_relaxed(launch.pinned + launch.words + block_index(), 1);
  }
  ROLLED for (u32 i = 0; i < launch.counted; i++) count_finished((State*)block.round.operands[i]);
}
