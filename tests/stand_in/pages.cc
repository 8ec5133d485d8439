// Each mapping is: a guard page, slack, the bytes, less than kAlignment of slack, a guard page.
#include "pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <vector>

#include "runtime.h"

namespace stand_in::pages {
namespace {

// What HIP promises of an allocation.
constexpr size_t kAlignment = 256;
constexpr char kGarbage = char(0xa5);
// Only this much is poisoned at each end, as a page costs nothing until it is touched.
constexpr size_t kPoisoned = 64 << 10;
// This many freed mappings stay reserved.
constexpr size_t kQuarantine = 1024;

const size_t kPage = sysconf(_SC_PAGESIZE);

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }
size_t span(size_t size) { return round_up(size, kPage); }
size_t lead(size_t size) { return span(size) - round_up(size, kAlignment); }

char* reserve(char* at, size_t len) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  return static_cast<char*>(mmap(at, len, PROT_NONE, flags, -1, 0));
}

}  // namespace

int create(size_t size, size_t annex) {
  int file = memfd_create("stand-in", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, span(size) + annex) == 0) return file;
  close(file);
  return -1;
}

void* map_annex(int file, size_t size, size_t annex) {
  void* start = mmap(nullptr, annex, PROT_READ | PROT_WRITE, MAP_SHARED, file, span(size));
  if (start == MAP_FAILED) fatal("cannot map the annex of an allocation");
  return start;
}

char* map(int file, size_t size) {
  size_t len = span(size) + 2 * kPage;
  char* guard = reserve(nullptr, len);
  require(guard != MAP_FAILED, hipErrorOutOfMemory);
  int flags = MAP_SHARED | MAP_FIXED | (file < 0 ? MAP_ANONYMOUS : 0);
  if (mmap(guard + kPage, span(size), PROT_READ | PROT_WRITE, flags, file, 0) == MAP_FAILED) {
    munmap(guard, len);
    throw hipErrorOutOfMemory;
  }
  // As with a real card, a forked child does not inherit it.
  madvise(guard + kPage, span(size), MADV_DONTFORK);
  return guard + kPage + lead(size);
}

void poison(char* start, size_t size) {
  char* first = start - lead(size);
  size_t len = std::min(span(size), kPoisoned);
  memset(first, kGarbage, len);
  memset(first + span(size) - len, kGarbage, len);
}

void check_slack(const char* start, size_t size) {
  auto is_intact = [](const char* from, const char* to) {
    return std::count(from, to, kGarbage) == to - from;
  };
  if (!is_intact(start - lead(size), start) || !is_intact(start + size, start + round_up(size, kAlignment)))
    fatal("something wrote just outside the %zu bytes at %p", size, start);
}

void unmap(char* start, size_t size) {
  static auto& freed = *new std::deque<std::pair<char*, size_t>>;
  auto [guard, len] = freed.emplace_back(start - lead(size) - kPage, span(size) + 2 * kPage);
  reserve(guard, len);
  if (freed.size() <= kQuarantine) return;
  munmap(freed.front().first, freed.front().second);
  freed.pop_front();
}

bool are_mapped(const void* start, size_t size) {
  size_t offset = uintptr_t(start) % kPage;
  std::vector<unsigned char> residency(span(offset + size) / kPage);
  return mincore(reinterpret_cast<void*>(uintptr_t(start) - offset), offset + size, residency.data()) == 0;
}

}  // namespace stand_in::pages
