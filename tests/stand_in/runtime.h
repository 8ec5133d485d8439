// What every entry point shares: the way in, the one lock, and tables of handles.
//
//   lifecycle.cc  init, teardown and injected faults    queue.cc    hardware queues
//   devices.cc    properties and peer access            streams.cc  streams and events
//   memory.cc     allocations, pinning and IPC          graphs.cc   capture and edits
//   copies.cc     copies and fills                      modules.cc  code objects and launches
//   blocks.cc     a kernel's blocks and threads         access.cc   what a kernel may touch
//   replays.cc    executable graphs
//
// All state is under the one lock and is never destroyed, as the stand-in's threads outlive `exit`.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "errors.h"

#define HIP_API extern "C" __attribute__((visibility("default")))

namespace stand_in {

enum class Kind {
  Inert,     // Needs no device, and does not initialise the runtime.
  Plain,     // Fails only if misused.
  Fallible,  // Acquires something or queues work: counts towards STAND_IN_FAIL=N.
};

// Runs the body of an entry point, with the lock held. The body fails by throwing a hipError_t.
hipError_t serve(const char* function, Kind kind, const std::function<void()>& body);

inline void require(bool condition, hipError_t otherwise = hipErrorInvalidValue) {
  if (!condition) throw otherwise;
}

[[noreturn]] __attribute__((format(printf, 1, 2))) void fatal(const char* format, ...);

// The one lock. Waiting on a Signal releases it.
extern std::mutex state;
using Signal = std::condition_variable_any;

// Starts a detached thread named "stand-in". Returns whether the system allowed it.
bool start_thread(std::function<void()> body);

// What tests watch for leaks.
struct Live {
  long allocations, pinned, imports, streams, events, graphs, modules, bytes;
};
extern Live live;

// A handle that no other object of any kind has had.
void* new_handle();

// The live objects of one kind. A stale or foreign handle is an error, never a wild access.
template <class T>
class Handles {
 public:
  explicit Handles(long* count = nullptr, hipError_t unknown = hipErrorInvalidHandle)
      : count(count), unknown(unknown) {}

  void* add(std::shared_ptr<T> object, void* handle = new_handle()) {
    if (count) ++*count;
    return objects.emplace(handle, std::move(object)).first->first;
  }

  std::shared_ptr<T> get(void* handle) const {
    auto found = objects.find(handle);
    require(found != objects.end(), unknown);
    return found->second;
  }

  void remove(void* handle) {
    require(objects.erase(handle), unknown);
    if (count) --*count;
  }

  auto begin() const { return objects.begin(); }
  auto end() const { return objects.end(); }

 private:
  std::map<void*, std::shared_ptr<T>>& objects = *new std::map<void*, std::shared_ptr<T>>;
  long* count;
  hipError_t unknown;
};

// The calling thread's device.
int current_device();
// The card behind `device`, which must exist.
int card_of(int device);
// Whether the process has let `device` reach the memory of `card`.
bool has_enabled_access(int device, int card);

}  // namespace stand_in
