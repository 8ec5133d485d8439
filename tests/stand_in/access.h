// What access.cc needs to know of a kernel.
#pragma once

#include <cstdint>

#include "blocks.h"

namespace stand_in {

// Every launch is one of these.
struct NumberedLaunch : Launch {
  // From 1, on each device.
  uint64_t number;
};

}  // namespace stand_in
