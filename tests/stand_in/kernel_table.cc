// The library's own kernels, compiled for the CPU.
#include <cstring>

#include "kernels.cc"

static_assert(sizeof(Arguments) == stand_in::kArgumentBytes);

#define ENTRY(kernel) \
  {#kernel, [](const void* arguments) { kernel(*static_cast<const Arguments*>(arguments)); }}

const stand_in::Kernel* stand_in::kernel_named(const char* name) {
  static constexpr Kernel kKernels[] = {
      ENTRY(ncclKernel_convoke_flagged),
      ENTRY(ncclKernel_convoke_group),
      ENTRY(ncclKernel_convoke_collective),
      ENTRY(ncclKernel_convoke_wait),
      ENTRY(ncclKernel_convoke_probe),
      ENTRY(ncclKernel_convoke_stamp),
  };
  for (const Kernel& kernel : kKernels)
    if (!strcmp(kernel.name, name)) return &kernel;
  return nullptr;
}
