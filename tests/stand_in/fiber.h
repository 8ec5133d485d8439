// Stacks between which one thread switches, with no system call.
#pragma once

#include <cstddef>

namespace stand_in {

// Saves the caller in `*from` and resumes `to`.
extern "C" void stand_in_switch(void** from, void* to);

// A stack with a guard page, kept for the life of the process.
class Stack {
 public:
  Stack();
  // What to switch to for a fresh run of `entry`, which must not return.
  void* start(void (*entry)());

 private:
  char* top;
};

}  // namespace stand_in
