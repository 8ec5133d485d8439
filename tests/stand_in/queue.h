// Hardware queues. Each is a thread that runs its packets one at a time, whichever streams they
// came from, so a kernel that waits holds up every stream that shares its queue.
//
// Everything here is called with the lock held.
#pragma once

#include <chrono>
#include <deque>
#include <vector>

#include "runtime.h"

namespace stand_in {

class Queue;

// A kernel, a copy or a fill. It runs without the lock.
using Work = std::function<void()>;

// A moment in a queue: when this many of its packets have finished.
struct Point {
  Queue* queue = nullptr;
  uint64_t packets = 0;

  bool is_reached() const;
  // Releases the lock while it waits.
  void await() const;
};

class Queue {
 public:
  // A queue for one more stream: an unused or new one while there is any, else the least shared.
  // As in HIP, high (negative), normal and low priority each have their own.
  static Queue* acquire(int device, int priority);
  void release() { streams--; }

  // Queues `work`, which may be empty, to start once every point in `after` is reached.
  Point submit(std::vector<Point> after, Work work);
  Point end() { return {this, submitted}; }

 private:
  friend Point;
  friend bool drain_all_within(std::chrono::milliseconds);

  struct Packet {
    std::vector<Point> after;
    Work work;
  };

  void run();

  std::deque<Packet> packets;
  uint64_t submitted = 0, finished = 0;
  int streams = 0;
  Signal on_submit, on_finish;
};

// These wait for the work that is queued now.
void drain(int device);
void drain_all();
bool drain_all_within(std::chrono::milliseconds limit);

}  // namespace stand_in
