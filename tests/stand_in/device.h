// What passes between the kernels and the rest of the stand-in, which are compiled apart.
#pragma once

#include <cstddef>

namespace stand_in {

// Every kernel takes one struct of this size by value.
constexpr size_t kArgumentBytes = 3840;

struct Kernel {
  const char* name;
  void (*run)(const void* arguments);
};

// The kernel with this name, if any.
const Kernel* kernel_named(const char* name);

// The rest is for code that runs in a kernel.

unsigned thread_index();
unsigned block_index();
void block_barrier(const char* file = __builtin_FILE(), int line = __builtin_LINE());
void relax();
// The real time, except in the probe kernel, where each block has a clock of its own. Only its accesses
// move that, each by what the settings say of its link, so that link tests agree on every run.
unsigned long long nanoseconds();

// These end the process unless this device may access `len` bytes, aligned to `len`, at `address`.
void check_load(const void* address, size_t len);
// False if the link loses the store of `value`, or keeps it for later kernels.
bool store_lands(const void* address, size_t len, const void* value = nullptr);
// A read-modify-write needs the device's own memory, as PCIe may have no atomics.
void check_update(const void* address, size_t len);

}  // namespace stand_in
