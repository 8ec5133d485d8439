// Streams and events: the order in which work reaches the hardware queues.
#include "streams.h"

#include <utility>

#include "settings.h"
#include "versions.h"

namespace stand_in {
namespace {

constexpr unsigned hipStreamNonBlocking = 1;
constexpr unsigned hipEventBlockingSync = 1, hipEventDisableTiming = 2;
constexpr uintptr_t hipStreamPerThread = 2;

Handles<Stream> streams(&live.streams, hipErrorContextIsDestroyed);
Handles<Event> events(&live.events);
// Made at their first use, when they take a hardware queue like any other stream.
auto* const null_streams = new std::shared_ptr<Stream>[kMaxCards];

// Made at their first use too, and kept for good.
Handles<Stream> per_thread_streams;

// The handle of the stream that was destroyed last, which the next one gets.
void* vacant;

// All but the null stream.
std::vector<const Stream*> streams_on(int device) {
  std::vector<const Stream*> found;
  for (const auto* table : {&streams, &per_thread_streams})
    for (const auto& [handle, stream] : *table)
      if (stream->device == device) found.push_back(stream.get());
  return found;
}

// The work that `stream` must wait for because the null stream and blocking streams take turns.
std::vector<Point> implicit_waits(const Stream& stream) {
  const Stream* null_stream = null_streams[stream.device].get();
  if (!stream.is_blocking || !null_stream) return {};
  if (&stream != null_stream) return {null_stream->last};
  std::vector<Point> points;
  for (const Stream* other : streams_on(stream.device)) {
    if (!other->is_blocking) continue;
    if (other->capture) other->capture->invalidate(hipErrorStreamCaptureImplicit);
    points.push_back(other->last);
  }
  return points;
}

// What a host that asks after the stream `handle` waits for.
std::vector<Point> outstanding(void* handle) {
  auto stream = stream_of(handle);
  if (stream->capture) stream->capture->invalidate(hipErrorStreamCaptureUnsupported);
  forbid_during_capture();
  std::vector<Point> points = handle ? std::vector<Point>() : implicit_waits(*stream);
  points.push_back(stream->last);
  return points;
}

}  // namespace

std::shared_ptr<Event> event_of(void* handle) { return events.get(handle); }

std::shared_ptr<Stream> stream_of(void* handle) {
  if (uintptr_t(handle) == hipStreamPerThread) {
    thread_local void* handles[kMaxCards];
    void*& own = handles[current_device()];
    if (!own) own = per_thread_streams.add(std::make_shared<Stream>(current_device(), true));
    return per_thread_streams.get(own);
  }
  if (handle) return streams.get(handle);
  auto& stream = null_streams[current_device()];
  if (!stream) stream = std::make_shared<Stream>(current_device(), true);
  return stream;
}

void Stream::enqueue(Work work, std::vector<Point> after) {
  if (capture) return capture->add(branch, std::move(work));
  for (const Point& point : implicit_waits(*this)) after.push_back(point);
  last = queue->submit(std::move(after), std::move(work));
}

HIP_API hipError_t hipStreamCreateWithPriority(void** stream, unsigned flags, int priority) {
  return serve(__func__, Kind::Fallible, [&] {
    require(stream && flags <= hipStreamNonBlocking);
    bool is_blocking = flags != hipStreamNonBlocking;
    auto made = std::make_shared<Stream>(current_device(), is_blocking, priority);
    *stream = streams.add(made, vacant ? std::exchange(vacant, nullptr) : new_handle());
  });
}

HIP_API hipError_t hipStreamDestroy(void* handle) {
  return serve(__func__, Kind::Plain, [&] {
    require(handle, hipErrorInvalidHandle);
    auto stream = streams.get(handle);
    if (stream->capture) stream->capture->invalidate(hipErrorStreamCaptureUnsupported);
    streams.remove(handle);
    // Where streams have ids, this does all that HIP's manual allows, and CUDA does.
    if (settings().has_hip(7, 1)) vacant = handle;
    else Point(stream->last).await();
  });
}

static hipError_t get_stream_id(void* stream, unsigned long long* id) {
  return serve("hipStreamGetId", Kind::Plain, [&] {
    require(id);
    *id = stream_of(stream)->id;
  });
}
HIP_API_SINCE(7, 1, hipStreamGetId, get_stream_id);

HIP_API hipError_t hipStreamQuery(void* stream) {
  return serve(__func__, Kind::Plain, [&] {
    for (const Point& point : outstanding(stream)) require(point.is_reached(), hipErrorNotReady);
  });
}

HIP_API hipError_t hipStreamSynchronize(void* stream) {
  return serve(__func__, Kind::Plain, [&] {
    for (const Point& point : outstanding(stream)) point.await();
  });
}

HIP_API hipError_t hipDeviceSynchronize() {
  return serve(__func__, Kind::Plain, [&] {
    // No capture mode permits this: it would have to wait for the captured streams too.
    for (const Stream* stream : streams_on(current_device()))
      if (stream->capture) stream->capture->invalidate(hipErrorStreamCaptureUnsupported);
    drain(current_device());
  });
}

HIP_API hipError_t hipEventCreateWithFlags(void** handle, unsigned flags) {
  return serve(__func__, Kind::Fallible, [&] {
    require(handle && !(flags & ~(hipEventBlockingSync | hipEventDisableTiming)));
    auto event = std::make_shared<Event>();
    event->device = current_device();
    *handle = events.add(event);
  });
}

HIP_API hipError_t hipEventDestroy(void* event) {
  return serve(__func__, Kind::Plain, [&] { events.remove(event); });
}

HIP_API hipError_t hipEventRecord(void* event_handle, void* stream_handle) {
  return serve(__func__, Kind::Fallible, [&] {
    auto event = events.get(event_handle);
    auto stream = stream_of(stream_handle);
    require(event->device == stream->device, hipErrorInvalidHandle);
    event->capture = stream->capture;
    if (stream->capture) {
      event->nodes = stream->capture->branches[stream->branch].frontier;
      return;
    }
    stream->enqueue(nullptr);
    event->point = stream->last;
  });
}

HIP_API hipError_t hipEventQuery(void* handle) {
  return serve(__func__, Kind::Plain, [&] {
    auto event = events.get(handle);
    if (event->capture && !event->capture->branches.empty()) event->capture->invalidate(hipErrorCapturedEvent);
    forbid_during_capture();
    require(event->point.is_reached(), hipErrorNotReady);
  });
}

HIP_API hipError_t hipStreamWaitEvent(void* stream_handle, void* event_handle, unsigned flags) {
  return serve(__func__, Kind::Fallible, [&] {
    require(flags == 0);
    auto event = events.get(event_handle);
    auto stream = stream_of(stream_handle);
    if (event->capture) {
      require(!event->capture->branches.empty(), hipErrorCapturedEvent);
      if (!stream_handle) event->capture->invalidate(hipErrorStreamCaptureImplicit);
      Capture::follow(event->capture, stream, event->nodes);
    } else if (event->point.queue) {
      if (stream->capture) stream->capture->invalidate(hipErrorStreamCaptureIsolation);
      stream->enqueue(nullptr, {event->point});
    }
  });
}

}  // namespace stand_in
