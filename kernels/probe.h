// `convoke_probe`: the test of a link at start-up.
#pragma once
#include "link.h"

// Tests a link at start-up, and waits for nobody. One thread.
// Arguments: where to read or null, where to write, how many words, what to add to each, and a flush
// register or null. Without a source, word i is i.
DEVICE void run_probe(const Arguments& arguments) {
  const u64* from = (const u64*)arguments.word[0];
  u64* to = (u64*)arguments.word[1];
  for (u64 i = 0; i < arguments.word[2]; i++) store_relaxed(to + i, (from ? load_acquire(from + i) : i) + arguments.word[3]);
  Link link = {};
  link.flush = (u32*)arguments.word[4];
  publish(link);
}
