// The hardware queues of each device, and the threads that run them.
#include "queue.h"

#include <algorithm>

#include "settings.h"

namespace stand_in {
namespace {

// By device, then by priority.
auto* const queues_of = new std::map<int, std::vector<Queue*>>[kMaxCards];

// The ends of the queues of the devices from `first` up to `last`.
std::vector<Point> ends(int first, int last) {
  std::vector<Point> points;
  for (int device = first; device < last; device++)
    for (const auto& [priority, queues] : queues_of[device])
      for (Queue* queue : queues) points.push_back(queue->end());
  return points;
}

}  // namespace

bool Point::is_reached() const { return !queue || queue->finished >= packets; }

void Point::await() const {
  while (!is_reached()) queue->on_finish.wait(state);
}

Queue* Queue::acquire(int device, int priority) {
  std::vector<Queue*>& queues = queues_of[device][std::clamp(priority, -1, 1)];
  auto load = [](Queue* queue) { return std::pair(queue->streams, queue->submitted > queue->finished); };
  auto best =
      std::min_element(queues.begin(), queues.end(), [&](Queue* a, Queue* b) { return load(a) < load(b); });
  Queue* queue = best == queues.end() ? nullptr : *best;
  if (queues.size() < settings().hardware_queues && (!queue || load(queue) != std::pair(0, false))) {
    auto fresh = std::make_unique<Queue>();
    require(start_thread([queue = fresh.get()] { queue->run(); }), hipErrorOutOfMemory);
    queue = queues.emplace_back(fresh.release());
  }
  queue->streams++;
  return queue;
}

Point Queue::submit(std::vector<Point> after, Work work) {
  packets.push_back({std::move(after), std::move(work)});
  on_submit.notify_one();
  return {this, ++submitted};
}

void Queue::run() {
  for (state.lock();; finished++, on_finish.notify_all()) {
    while (packets.empty()) on_submit.wait(state);
    Packet packet = std::move(packets.front());
    packets.pop_front();
    for (const Point& point : packet.after) point.await();
    if (!packet.work) continue;
    state.unlock();
    packet.work();
    state.lock();
  }
}

void drain(int device) {
  for (const Point& end : ends(device, device + 1)) end.await();
}

void drain_all() {
  for (const Point& end : ends(0, kMaxCards)) end.await();
}

bool drain_all_within(std::chrono::milliseconds limit) {
  auto deadline = std::chrono::steady_clock::now() + limit;
  for (const Point& end : ends(0, kMaxCards))
    if (!end.queue->on_finish.wait_until(state, deadline, [&] { return end.is_reached(); })) return false;
  return true;
}

}  // namespace stand_in
