// The library's own kernels, compiled for the CPU.
#include <cstring>

#include "kernels.cc"

static_assert(sizeof(Arguments) == stand_in::kArgumentBytes);

#define ENTRY(kernel) \
  {#kernel, [](const void* arguments) { kernel(*static_cast<const Arguments*>(arguments)); }}

const stand_in::Kernel* stand_in::kernel_named(const char* name) {
  static constexpr Kernel kKernels[] = {
      ENTRY(convoke_flagged),
      ENTRY(convoke_collective),
      ENTRY(convoke_wait),
      ENTRY(convoke_probe),
  };
  for (const Kernel& kernel : kKernels)
    if (!strcmp(kernel.name, name)) return &kernel;
  return nullptr;
}
