// All of convoke's device code, for AMD, NVIDIA and the stand-in runtime of the tests.
#include "collective.h"
#include "flagged.h"
#include "probe.h"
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

// Tests a link at start-up.
KERNEL(512) void convoke_probe(const Arguments arguments) { run_probe(arguments); }
