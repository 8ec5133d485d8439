// Decides what becomes of a kernel's access to memory: it works, it is lost, it stalls, or it faults.
#include <unistd.h>

#include <vector>

#include "blocks.h"
#include "memory.h"
#include "settings.h"

namespace stand_in {
namespace {

// A region that the running device may touch.
struct Window {
  Region region;
  bool is_own, loses_writes;
};

[[noreturn]] void fault(const void* address, size_t len, const char* why) {
  const Launch& launch = current_launch();
  fatal("%s on device %d, block %u, thread %u, touched %zu bytes at %p: %s", launch.kernel->name,
        launch.device, block_index(), thread_index(), len, address, why);
}

Window open_window(const void* address, size_t len, int device) {
  std::unique_lock lock(state);
  const Region* region = region_at(address);
  if (!region) fault(address, len, "they are not allocated, imported or pinned");
  if (!region->holds(address, len)) fault(address, len, "they run past the end of their memory");
  int card = card_of(device);
  if (!region->is_on_card() || region->card == card) return {*region, region->is_on_card(), false};
  // An import enables access for the importing device.
  if (region->device != device && !has_enabled_access(device, region->card))
    fault(address, len, "they are a peer's, and access to it is not enabled");
  if (!settings().is_xgmi && !settings().cards[region->card].has_large_bar)
    fault(address, len, "they are on a peer without a large BAR");
  Link link = settings().links[card][region->card];
  if (link == Link::Stalls)
    for (lock.unlock();;) pause();
  return {*region, false, link == Link::LosesWrites};
}

// Each thread remembers its windows, so that accesses do not need the lock.
const Window& window_at(const void* address, size_t len) {
  thread_local struct {
    std::vector<Window> windows;
    int device;
    uint64_t regions_ended;
  } cache;
  if (uintptr_t(address) & (len - 1)) fault(address, len, "they are misaligned");
  int device = current_launch().device;
  // Acquire: pairs with the end of a region in memory.cc.
  uint64_t ended = regions_ended.load(std::memory_order_acquire);
  if (cache.device != device || cache.regions_ended != ended) cache = {{}, device, ended};
  for (const Window& window : cache.windows)
    if (window.region.holds(address, len)) return window;
  return cache.windows.emplace_back(open_window(address, len, device));
}

}  // namespace

void check_load(const void* address, size_t len) { window_at(address, len); }

bool store_lands(const void* address, size_t len) {
  note_progress();
  return !window_at(address, len).loses_writes;
}

void check_update(const void* address, size_t len) {
  if (!window_at(address, len).is_own) fault(address, len, "an atomic update needs the device's own memory");
}

}  // namespace stand_in
