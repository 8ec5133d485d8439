// The stores that have reached a card's memory behind its cache, so that only a later kernel sees them.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>

#include "runtime.h"

namespace stand_in {

// It lies in an allocation's file, so peers in other processes add to it too. Zeros are an empty one.
class Backlog {
 public:
  void add(size_t offset, const void* value, size_t len) {
    uint64_t index = added++;
    if (index >= kCapacity) fatal("kernels keep writing over a link on which no running kernel sees it");
    stores[index].offset = offset;
    memcpy(stores[index].value, value, len);
    stores[index].len = len;
  }

  // Called with the lock held, in the process that made the allocation at `start`.
  void deliver(char* start) {
    for (; delivered < kCapacity && stores[delivered].len; delivered++)
      memcpy(start + stores[delivered].offset, stores[delivered].value, stores[delivered].len);
  }

 private:
  static constexpr size_t kCapacity = 1 << 15;

  struct Store {
    // Written last, and sequentially consistent: whoever finds it nonzero finds the rest.
    std::atomic<uint64_t> len;
    uint64_t offset;
    char value[16];
  };

  std::atomic<uint64_t> added;
  uint64_t delivered;
  Store stores[kCapacity];
};

}  // namespace stand_in
