// The memory that devices can address. The functions here are called with the lock held.
#pragma once

#include <atomic>

#include "runtime.h"

namespace stand_in {

class Backlog;

struct Region {
  enum Type { Allocated, Imported, Pinned, Register };

  bool is_on_card() const { return type == Allocated || type == Imported; }
  bool holds(const void* address, size_t len) const {
    size_t offset = uintptr_t(address) - uintptr_t(start);
    return offset <= size && len <= size - offset;
  }

  Type type;
  char* start;
  size_t size;
  // For memory on a card: the card, and the device for which it was allocated or imported.
  int card = -1, device = -1;
  // The memfd behind an allocation.
  int file = -1;
  // For memory on a card to which a stale link leads.
  Backlog* backlog = nullptr;
};

// The region that `address` lies in, if any.
const Region* region_at(const void* address);

// Grows whenever a region ends, so that kernels know to drop the regions they have cached.
extern std::atomic<uint64_t> regions_ended;

// Lets the kernel that starts on `device` see what came over stale links. Takes the lock itself.
void deliver_backlogs(int device);

// Lets kernels write to a device's register.
void map_register(uint32_t* address);

}  // namespace stand_in
