// Streams, events and captures. Everything here is called with the lock held.
#pragma once

#include <thread>

#include "queue.h"

namespace stand_in {

struct Capture;

// For each branch of a capture, how many of its nodes are known to have finished.
using Clock = std::vector<size_t>;

struct Stream {
  Stream(int device, bool is_blocking, int priority = 0)
      : device(device), is_blocking(is_blocking), queue(Queue::acquire(device, priority)) {}
  Stream(const Stream&) = delete;
  ~Stream() { queue->release(); }

  // Queues `work` behind this stream's earlier work and `after`, or adds it to the capture.
  void enqueue(Work work, std::vector<Point> after = {});

  const int device;
  // Whether it takes turns with the null stream.
  const bool is_blocking;
  Queue* const queue;
  Point last;

  std::shared_ptr<Capture> capture;
  size_t branch = 0;
};

// The stream behind a handle. Null is the null stream of the current device, and
// hipStreamPerThread the calling thread's own stream there.
std::shared_ptr<Stream> stream_of(void* handle);

// Work in the order of its capture. Each captured stream is a branch; branch 0 began the capture.
struct Graph {
  struct Node {
    size_t branch;
    int device;
    Clock after;
    Work work;
  };
  std::vector<Node> nodes;
};

enum class CaptureMode : int { Global, ThreadLocal, Relaxed };

struct Capture {
  void add(size_t branch, Work work);
  // Makes `stream`, which joins the capture if need be, wait for `clock`.
  static void follow(const std::shared_ptr<Capture>& capture, const std::shared_ptr<Stream>& stream,
                     const Clock& clock);
  // Fails the capture and the current call.
  [[noreturn]] void invalidate(hipError_t error);

  struct Branch {
    std::shared_ptr<Stream> stream;
    Clock clock;
  };

  unsigned long long id;
  CaptureMode mode;
  std::thread::id thread;
  std::vector<Branch> branches;  // Empty once it has ended.
  Graph graph;
  bool is_invalid = false;
};

// For calls that may synchronise: fails those captures, and the call, that this thread's mode protects.
void forbid_during_capture();

}  // namespace stand_in
