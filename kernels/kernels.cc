// All of convoke's device code, for AMD, NVIDIA and the stand-in runtime of the tests.
#include "collective.h"
#include "flagged.h"
#include "transfer.h"

// The flagged wire. Arguments: one `FlaggedTask` for each rank in the launch.
KERNEL(1024) void convoke_flagged(const Arguments arguments) { run_flagged(arguments); }

// The slots and mapped wires. Arguments: one `Task` with its program for each rank in the launch.
KERNEL(512) void convoke_collective(const Arguments arguments) {
  SHARED Lane lane;
  run_collective(lane, arguments);
}

// Arguments: a `Transfers`, then each `Transfer`.
KERNEL(512) void convoke_transfer(const Arguments arguments) {
  SHARED Exchange exchange;
  run_transfers(exchange, arguments);
}

// Holds a stream until a rank's earlier launches, on other streams, have ended. One thread.
// Arguments: the `State`, and the blocks launched so far. Those launches end by themselves or by an
// abort, so this needs no abort word of its own, but for the one that says that nothing will run again.
KERNEL(512) void convoke_wait(const Arguments arguments) {
  State* state = (State*)arguments.word[0];
  while (load_acquire(&state->finished) < arguments.word[1] && !load_relaxed(&state->closed)) relax();
}

// Tests a link at start-up, and waits for nobody. One thread.
// Arguments: where to read or null, where to write, how many words, what to add to each, and a flush
// register or null. Without a source, word i is i.
KERNEL(512) void convoke_probe(const Arguments arguments) {
  const u64* from = (const u64*)arguments.word[0];
  u64* to = (u64*)arguments.word[1];
  for (u64 i = 0; i < arguments.word[2]; i++) store_relaxed(to + i, (from ? load_acquire(from + i) : i) + arguments.word[3]);
  Link link = {};
  link.flush = (u32*)arguments.word[4];
  publish(link);
}
