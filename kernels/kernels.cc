// All of convoke's device code, for AMD, NVIDIA and the stand-in runtime of the tests.
//
// Profilers count a kernel as communication if its name starts with `nccl` and has `Kernel` in it.
#include "flagged_launch.h"
#include "list.h"
#include "probe.h"
#include "stamp.h"
#include "wait.h"

// One small collective of one rank. Arguments: a `FlaggedLaunch`.
KERNEL(640) void ncclKernel_convoke_flagged(const Arguments arguments) {
  SHARED Votes votes;
  run_flagged(votes, arguments);
}

// Several of them. Arguments: the same.
KERNEL(512) void ncclKernel_convoke_group(const Arguments arguments) {
  SHARED Votes votes;
  run_flagged_group(votes, arguments);
}

// Any collectives, sends and receives. Arguments: a `ListLaunch`.
KERNEL(kThreads) void ncclKernel_convoke_collective(const Arguments arguments) {
  SHARED Block block;
  run_list(block, arguments);
}

// Orders a launch or a replay behind the rank's launches on other streams.
KERNEL(512) void ncclKernel_convoke_wait(const Arguments arguments) { run_wait(arguments); }

// Tests a link at start-up.
KERNEL(512) void ncclKernel_convoke_probe(const Arguments arguments) { run_probe(arguments); }

// Times a launch that is traced. Arguments: a `Stamp`.
KERNEL(512) void ncclKernel_convoke_stamp(const Arguments arguments) { run_stamp(arguments); }
