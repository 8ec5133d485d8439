// Code objects and launches. A code object is only inspected: what runs is the same source,
// compiled for the CPU.
#include <elf.h>

#include <cstring>
#include <set>
#include <string>
#include <utility>

#include "access.h"
#include "memory.h"
#include "settings.h"
#include "streams.h"

namespace stand_in {
namespace {

constexpr int HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 0;
// The keys of a launch's `extra` list.
enum Extra : uintptr_t { BufferPointer = 1, BufferSize = 2, End = 3 };

constexpr int ELFOSABI_AMDGPU_HSA = 64;
// The low byte of e_flags, by architecture.
constexpr std::pair<const char*, unsigned> kMachines[] = {
    {"gfx900", 0x2c},  {"gfx906", 0x2f},  {"gfx908", 0x30},  {"gfx90a", 0x3f},  {"gfx942", 0x4c},
    {"gfx1010", 0x33}, {"gfx1030", 0x36}, {"gfx1031", 0x37}, {"gfx1032", 0x38}, {"gfx1033", 0x39},
    {"gfx1034", 0x3e}, {"gfx1035", 0x3d}, {"gfx1036", 0x45}, {"gfx1100", 0x41}, {"gfx1101", 0x46},
    {"gfx1102", 0x47}, {"gfx1103", 0x44}, {"gfx1150", 0x43}, {"gfx1151", 0x4a}, {"gfx1200", 0x48},
    {"gfx1201", 0x4e}, {"gfx950", 0x4f},  {"gfx1152", 0x55}, {"gfx1153", 0x58}, {"gfx1250", 0x49},
};

struct Module {
  int device;
  std::set<std::string> symbols;
};

struct Function {
  int device;
  const Kernel* kernel;
};

Handles<Module> modules(&live.modules);
Handles<Function> functions;
uint64_t launches[kMaxCards];

bool is_for(const Elf64_Ehdr& header, const std::string& architecture) {
  // Early HIP 5 reads no code object later than version 4, which has the number 2 here.
  if (!settings().has_hip(5, 6) && header.e_ident[EI_ABIVERSION] > 2) return false;
  for (auto [name, machine] : kMachines)
    if (architecture == name) return (header.e_flags & 0xff) == machine;
  return false;
}

std::set<std::string> symbols_in(const char* image, const Elf64_Ehdr& header) {
  std::set<std::string> names;
  auto* sections = reinterpret_cast<const Elf64_Shdr*>(image + header.e_shoff);
  for (auto* section = sections; section < sections + header.e_shnum; section++) {
    if (section->sh_type != SHT_DYNSYM) continue;
    auto* symbols = reinterpret_cast<const Elf64_Sym*>(image + section->sh_offset);
    for (size_t i = 1; i < section->sh_size / sizeof *symbols; i++) {
      require(symbols[i].st_shndx != SHN_UNDEF, hipErrorInvalidImage);
      names.insert(image + sections[section->sh_link].sh_offset + symbols[i].st_name);
    }
  }
  return names;
}

const void* arguments_from(void** parameters, void** extra) {
  require(!parameters != !extra);
  if (extra) {
    require(Extra(uintptr_t(extra[0])) == BufferPointer && Extra(uintptr_t(extra[2])) == BufferSize &&
            Extra(uintptr_t(extra[4])) == End && extra[3]);
    // HIP copies as much as the kernel declares, whatever this says.
    require(*static_cast<size_t*>(extra[3]) == kArgumentBytes);
  }
  void* arguments = extra ? extra[1] : parameters[0];
  require(arguments);
  return arguments;
}

}  // namespace

HIP_API hipError_t hipModuleLoadData(void** module, const char* image) {
  return serve(__func__, Kind::Fallible, [&] {
    require(module && image);
    require(uintptr_t(image) % alignof(Elf64_Ehdr) == 0 && !strncmp(image, ELFMAG, SELFMAG),
            hipErrorInvalidImage);
    auto& header = *reinterpret_cast<const Elf64_Ehdr*>(image);
    require(header.e_machine == EM_AMDGPU && header.e_ident[EI_OSABI] == ELFOSABI_AMDGPU_HSA &&
                header.e_type == ET_DYN,
            hipErrorInvalidImage);
    int device = current_device();
    require(is_for(header, settings().cards[card_of(device)].architecture),
            settings().is_hip_5() ? hipErrorSharedObjectInitFailed : hipErrorNoBinaryForGpu);
    *module = modules.add(std::make_shared<Module>(Module{device, symbols_in(image, header)}));
  });
}

HIP_API hipError_t hipModuleGetFunction(void** function, void* module_handle, const char* name) {
  return serve(__func__, Kind::Fallible, [&] {
    require(function && name);
    auto module = modules.get(module_handle);
    require(module->device == current_device(), hipErrorInvalidDevice);
    // Each kernel in a code object has a descriptor.
    require(module->symbols.count(std::string(name) + ".kd"), hipErrorNotFound);
    const Kernel* kernel = kernel_named(name);
    if (!kernel) fatal("the code object has %s, which kernel_table.cc does not list", name);
    *function = functions.add(std::make_shared<Function>(Function{module->device, kernel}));
  });
}

HIP_API hipError_t hipFuncGetAttribute(int* value, int attribute, void* function) {
  return serve(__func__, Kind::Plain, [&] {
    require(value);
    functions.get(function);
    if (attribute != HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
      fatal("hipFuncGetAttribute: attribute %d is not implemented", attribute);
    *value = kMaxThreads;
  });
}

HIP_API hipError_t hipModuleLaunchKernel(void* function_handle, unsigned grid_x, unsigned grid_y,
                                         unsigned grid_z, unsigned block_x, unsigned block_y,
                                         unsigned block_z, unsigned shared_bytes, void* stream_handle,
                                         void** parameters, void** extra) {
  return serve(__func__, Kind::Fallible, [&] {
    auto function = functions.get(function_handle);
    auto stream = stream_of(stream_handle);
    require(function->device == current_device(), hipErrorInvalidDevice);
    require(stream->device == current_device(), hipErrorInvalidHandle);
    bool is_hip_6 = settings().hip_version == 6;
    require(grid_x && block_x, is_hip_6 ? hipErrorInvalidConfiguration : hipErrorInvalidValue);
    require(block_x <= kMaxThreads, is_hip_6 ? hipErrorInvalidValue : hipErrorInvalidConfiguration);
    if (grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1 || shared_bytes)
      fatal("only launches in one dimension, without dynamic shared memory, are implemented");
    auto launch = std::make_shared<NumberedLaunch>(
        NumberedLaunch{{function->kernel, stream->device, grid_x, block_x, {}}, ++launches[stream->device]});
    memcpy(launch->arguments, arguments_from(parameters, extra), kArgumentBytes);
    // HIP 5.2 overlooks the capture.
    auto capture = settings().has_hip(5, 3) ? stream->capture : std::exchange(stream->capture, nullptr);
    stream->enqueue([launch] {
      deliver_backlogs(launch->device);
      run_grid(*launch);
    });
    stream->capture = capture;
  });
}

}  // namespace stand_in
