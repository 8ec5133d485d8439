// Decides what becomes of a kernel's access to memory: it works, it is lost or held back, it stalls, or
// it faults. Also says how long it takes.
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <utility>
#include <vector>

#include "access.h"
#include "backlog.h"
#include "memory.h"
#include "runtime.h"
#include "settings.h"

namespace stand_in {
namespace {

// A region that the running device may touch.
struct Window {
  Region region;
  bool is_own;
  Link link;
  Speed speed;
};

// What the accesses of this thread's blocks have taken.
thread_local uint64_t picoseconds;

// Bytes, by whether they are the host's or a peer's, stored or loaded, and 16 at a time or fewer.
std::atomic<long> traffic[2][2][2];

void count_traffic(const Window& window, bool is_store, size_t len) {
  if (!window.is_own && settings().counts_traffic) traffic[!window.region.is_on_card()][is_store][len == 16] += len;
}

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
  if (!region->is_on_card()) return {*region, false, Link::Sound, settings().host_speed};
  if (region->card == card) return {*region, true, Link::Sound, settings().own_speed};
  // An import enables access for the importing device.
  if (region->device != device && !has_enabled_access(device, region->card))
    fault(address, len, "they are a peer's, and access to it is not enabled");
  if (!settings().is_xgmi && !settings().cards[region->card].has_large_bar)
    fault(address, len, "they are on a peer without a large BAR");
  Link link = settings().links[card][region->card];
  if (link == Link::Stalls)
    for (lock.unlock();;) pause();
  Speed speed = settings().peer_speed;
  if (link == Link::Slow) speed = {speed.latency_ns * 10, speed.megabytes_per_second / 10};
  return {*region, false, link, speed};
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

// A launch's blocks share the link.
void spend_bandwidth(const Window& window, size_t len) {
  picoseconds += len * current_launch().blocks * 1'000'000 / window.speed.megabytes_per_second;
}

}  // namespace

// Polls are free, since their number differs from run to run.
void check_load(const void* address, size_t len) {
  const Window& window = window_at(address, len);
  count_traffic(window, false, len);
  if (len > sizeof(uint64_t)) spend_bandwidth(window, len);
}

bool store_lands(const void* address, size_t len, const void* value) {
  note_progress();
  const Window& window = window_at(address, len);
  count_traffic(window, true, len);
  if (len > sizeof(uint64_t)) spend_bandwidth(window, len);
  // A single word is a flag, and is charged with the wait for its answer.
  if (len == sizeof(uint64_t)) picoseconds += 2 * window.speed.latency_ns * 1000;
  if (window.link == Link::Stale && value)
    window.region.backlog->add(static_cast<const char*>(address) - window.region.start, value, len);
  return window.link != Link::LosesWrites && window.link != Link::Stale;
}

void check_update(const void* address, size_t len) {
  if (!window_at(address, len).is_own) fault(address, len, "an atomic update needs the device's own memory");
}

HIP_API long stand_in_take_traffic(bool is_hosts, bool is_store, bool is_wide) {
  return traffic[is_hosts][is_store][is_wide].exchange(0);
}

unsigned long long nanoseconds() {
  constexpr uint64_t kInterruption = 2'000'000'000;
  thread_local std::pair<int, uint64_t> latest;
  auto& launch = static_cast<const NumberedLaunch&>(current_launch());
  if (launch.kernel != kernel_named("ncclKernel_convoke_probe"))
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  // Every block's clock starts at its first reading.
  std::pair now(launch.device, launch.number);
  if (std::exchange(latest, now) == now) return (picoseconds + 999) / 1000;
  picoseconds = settings().interrupt && launch.number % settings().interrupt == 0 ? kInterruption : 0;
  return 0;
}

}  // namespace stand_in
