// Runs a kernel: each block on a thread of its own, and the block's threads as fibers.
#pragma once

#include "device.h"

namespace stand_in {

struct Launch {
  const Kernel* kernel;
  int device;
  unsigned blocks, threads;
  alignas(16) unsigned char arguments[kArgumentBytes];
};

// Returns when every block has finished. Called without the lock.
void run_grid(const Launch& launch);

// For code that runs in a kernel: its launch.
const Launch& current_launch();
// Says that this block has stored something, so that it is not merely spinning.
void note_progress();

}  // namespace stand_in
