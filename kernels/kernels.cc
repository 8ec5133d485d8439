// All of convoke's device code, for AMD, NVIDIA and the stand-in runtime of the tests.
#include "collective.h"
#include "flagged.h"
#include "probe.h"
#include "transfer.h"
#include "wait.h"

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

// Orders a launch or a replay behind the rank's launches on other streams.
KERNEL(512) void convoke_wait(const Arguments arguments) { run_wait(arguments); }

// Tests a link at start-up.
KERNEL(512) void convoke_probe(const Arguments arguments) { run_probe(arguments); }
