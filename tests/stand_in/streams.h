// Streams, events and captures. Everything here is called with the lock held.
#pragma once

#include <set>
#include <thread>

#include "queue.h"

namespace stand_in {

struct Capture;

// Nodes of one graph, by their places in it.
using Nodes = std::set<size_t>;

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
  const unsigned long long id = uintptr_t(new_handle());

  std::shared_ptr<Capture> capture;
  size_t branch = 0;
};

// The stream behind a handle. Null is the null stream of the current device, and
// hipStreamPerThread the calling thread's own stream there.
std::shared_ptr<Stream> stream_of(void* handle);

struct Event {
  int device;
  Point point;
  // If it was last recorded in a capture: which, and where.
  std::shared_ptr<Capture> capture;
  Nodes nodes;
};

// The event behind a handle.
std::shared_ptr<Event> event_of(void* handle);

// Calls its destructor when its last reference goes.
struct UserObject {
  ~UserObject() { destroy(value); }

  void* value;
  void (*destroy)(void*);
};

struct Graph {
  struct Node {
    enum Type { Captured, Wait, Record, Host } type;
    Nodes after;
    // A captured node has these, and a host node the work. Each captured stream is a branch; branch 0 began the capture.
    size_t branch = 0;
    int device = 0;
    Work work = nullptr;
    // The others have this.
    void* event = nullptr;
    void* handle = new_handle();
  };

  // The places of nodes, which must be this graph's and distinct.
  Nodes find(void* const* handles, size_t count) const;

  std::vector<Node> nodes;
  std::vector<std::shared_ptr<UserObject>> objects;
};

// The graph behind a handle, which may still be in capture.
std::shared_ptr<Graph> graph_of(void* handle);

enum class CaptureMode : int { Global, ThreadLocal, Relaxed };

struct Capture {
  void add(size_t branch, Work work);
  // Makes `stream`, which joins the capture if need be, wait for `nodes`.
  static void follow(const std::shared_ptr<Capture>& capture, const std::shared_ptr<Stream>& stream,
                     const Nodes& nodes);
  // Fails the capture and the current call.
  [[noreturn]] void invalidate(hipError_t error);

  struct Branch {
    std::shared_ptr<Stream> stream;
    // What its next node depends on, and the handles that were last given out for that.
    Nodes frontier;
    std::vector<void*> handles;
  };

  unsigned long long id;
  CaptureMode mode;
  std::thread::id thread;
  std::vector<Branch> branches;  // Empty once it has ended.
  void* graph_handle;
  std::shared_ptr<Graph> graph;
  // Those that were taken out of a frontier by hand, and need not be rejoined.
  Nodes dropped;
  bool is_invalid = false;
};

// For calls that may synchronise: fails those captures, and the call, that this thread's mode protects.
void forbid_during_capture();

}  // namespace stand_in
