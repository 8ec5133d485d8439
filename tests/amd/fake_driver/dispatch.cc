// Runs, on the CPU, the kernels that the real runtime hands to the fake driver: convoke's own from their source,
// as the stand-in runtime does, and HIP's fills and copies. A dispatch is recognised by the symbol of its kernel.
// There are no caches here and no check of accesses, for which see tests/stand_in.
#include <dlfcn.h>
#include <elf.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <string>
#include <thread>

#include "blocks.cc"
#include "fiber.cc"

extern "C" char* fake_driver_host_address(char* address);

namespace stand_in {

void check_load(const void*, size_t) {}
void check_update(const void*, size_t) {}
bool store_lands(const void*, size_t, const void*) { return note_progress(), true; }
// A clock that stands still leaves every link its nominal speed.
unsigned long long nanoseconds() { return 0; }
bool start_thread(std::function<void()> body) { return std::thread(std::move(body)).detach(), true; }

void fatal(const char* format, ...) {
  va_list values;
  va_start(values, format);
  fputs("fake driver: ", stderr), vfprintf(stderr, format, values), fputs("\n", stderr);
  abort();
}

}  // namespace stand_in

namespace {

void fill(char* start, char* end, const char* pattern, size_t bytes) {
  for (char* at = start; at < end; at += bytes) memcpy(at, pattern, bytes);
}

// These two return false unless `name` is a kernel of that HIP. The structs have the kernels' first parameters.
bool imitate_hip_6(const std::string& name, const void* arguments) {
  struct Fill { char *start, *pattern; uint32_t pattern_units, unit; char* end; };
  struct Copy { char *source, *target; uint64_t bytes; };
  if (name == "__amd_rocclr_fillBufferAligned") {
    auto [start, pattern, pattern_units, unit, end] = *static_cast<const Fill*>(arguments);
    return fill(start, end, pattern, pattern_units * unit), true;
  }
  auto* copy = static_cast<const Copy*>(arguments);
  return name == "__amd_rocclr_copyBuffer" && memmove(copy->target, copy->source, copy->bytes);
}

bool imitate_hip_5(const std::string& name, const void* arguments) {
  // One start is given, and says whether a unit has 1, 2, 4 or 8 bytes.
  struct Fill { char *starts[4], *pattern; uint32_t pattern_units; uint64_t offset, patterns; };
  struct Copy { char *source, *target; uint64_t from, to, size; uint32_t detail; };
  if (name == "__amd_rocclr_fillBufferAligned") {
    auto [starts, pattern, pattern_units, offset, patterns] = *static_cast<const Fill*>(arguments);
    int shift = std::find_if(starts, starts + 4, [](char* start) { return start; }) - starts;
    char* start = starts[shift] + (offset << shift);
    pattern = fake_driver_host_address(pattern);
    return fill(start, start + (patterns * pattern_units << shift), pattern, pattern_units << shift), true;
  }
  auto [source, target, from, to, size, detail] = *static_cast<const Copy*>(arguments);
  source = fake_driver_host_address(source), target = fake_driver_host_address(target);
  // The detail is the unit here. Below it is 8 for a copy of bytes, or else what is left after the whole words.
  if (name == "__amd_rocclr_copyBufferAligned") return memmove(target + to * detail, source + from * detail, size * detail);
  size_t bytes = detail == 8 ? size : (size - 1) * 4 + detail;
  return name == "__amd_rocclr_copyBuffer" && memmove(target + to, source + from, bytes);
}

// The name of the kernel whose descriptor lies at `offset` in a loaded code object.
std::string kernel_at(const char* image, uint64_t offset) {
  auto* header = reinterpret_cast<const Elf64_Ehdr*>(image);
  auto* segment = reinterpret_cast<const Elf64_Phdr*>(image + header->e_phoff);
  while (segment->p_type != PT_DYNAMIC) segment++;
  auto table = [&](int tag) {
    auto* entry = reinterpret_cast<const Elf64_Dyn*>(image + segment->p_vaddr);
    while (entry->d_tag != tag) entry++;
    return image + entry->d_un.d_ptr;
  };
  auto* symbol = reinterpret_cast<const Elf64_Sym*>(table(DT_SYMTAB));
  while (symbol->st_value != offset) symbol++;
  std::string name = table(DT_STRTAB) + symbol->st_name;
  return name.substr(0, name.rfind(".kd"));
}

}  // namespace

// Returns when the kernel has ended.
extern "C" __attribute__((visibility("default"))) void fake_driver_dispatch(const char* image, const char* descriptor,
                                                                            unsigned blocks, unsigned threads,
                                                                            const void* arguments) {
  using namespace stand_in;
  constexpr int kArgumentBytesAt = 8;
  std::string name = kernel_at(image, descriptor - image);
  static const bool is_hip_5 = dlopen("libamdhip64.so.5", RTLD_LAZY | RTLD_NOLOAD);
  if (is_hip_5 ? imitate_hip_5(name, arguments) : imitate_hip_6(name, arguments)) return;
  Launch launch = {kernel_named(name.c_str()), 0, blocks, threads, {}};
  if (!launch.kernel) fatal("cannot run the kernel %s", name.c_str());
  size_t bytes = *reinterpret_cast<const uint32_t*>(descriptor + kArgumentBytesAt);
  memcpy(launch.arguments, arguments, std::min(bytes, sizeof launch.arguments));
  run_grid(launch);
}
