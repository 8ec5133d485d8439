// Stream capture, and the edits of a graph.
#include <algorithm>
#include <utility>

#include "streams.h"
#include "versions.h"

namespace stand_in {
namespace {

enum CaptureStatus : int { None, Active, Invalidated };

constexpr unsigned hipStreamSetCaptureDependencies = 1, hipUserObjectNoDestructorSync = 1, hipGraphUserObjectMove = 1;

Handles<Graph> graphs(&live.graphs, hipErrorInvalidValue);
// The references that no graph has yet.
Handles<UserObject> user_objects(nullptr, hipErrorInvalidValue);
auto& captures = *new std::vector<std::shared_ptr<Capture>>;
unsigned long long latest_capture_id;
thread_local CaptureMode thread_mode = CaptureMode::Global;

bool is_valid(CaptureMode mode) { return mode >= CaptureMode::Global && mode <= CaptureMode::Relaxed; }

void join(const std::shared_ptr<Capture>& capture, const std::shared_ptr<Stream>& stream) {
  stream->capture = capture;
  stream->branch = capture->branches.size();
  capture->branches.push_back({stream, {}, {}});
}

// Whether the first branch has waited for all the work of the others.
bool is_rejoined(const Capture& capture) {
  const auto& nodes = capture.graph->nodes;
  std::vector<bool> is_reached(nodes.size());
  std::vector<size_t> next(capture.dropped.begin(), capture.dropped.end());
  next.insert(next.end(), capture.branches[0].frontier.begin(), capture.branches[0].frontier.end());
  while (!next.empty()) {
    size_t at = next.back();
    next.pop_back();
    if (!is_reached[at]) next.insert(next.end(), nodes[at].after.begin(), nodes[at].after.end());
    is_reached[at] = true;
  }
  for (size_t at = 0; at < nodes.size(); at++)
    if (nodes[at].type == Graph::Node::Captured && !is_reached[at]) return false;
  return true;
}

void describe_capture(void* handle, CaptureStatus* status, unsigned long long* id, void** graph,
                      void* const** nodes, size_t* count) {
  require(status);
  auto stream = handle ? stream_of(handle) : nullptr;
  auto capture = stream ? stream->capture : nullptr;
  *status = !capture ? None : capture->is_invalid ? Invalidated : Active;
  if (*status != Active) return;
  auto& [_, frontier, handles] = capture->branches[stream->branch];
  handles.clear();
  for (size_t at : frontier) handles.push_back(capture->graph->nodes[at].handle);
  if (id) *id = capture->id;
  if (graph) *graph = capture->graph_handle;
  if (nodes) *nodes = handles.data();
  if (count) *count = handles.size();
}

void add_event_node(void** node, void* handle, void* const* after, size_t count, void* event,
                    Graph::Node::Type type) {
  require(node);
  auto graph = graphs.get(handle);
  Graph::Node added{type, graph->find(after, count)};
  event_of(added.event = event);
  *node = graph->nodes.emplace_back(added).handle;
}

void change_edges(void* handle, void* const* from, void* const* to, size_t count, bool adds) {
  auto graph = graphs.get(handle);
  for (size_t i = 0; i < count; i++) {
    size_t first = *graph->find(from + i, 1).begin();
    Nodes& after = graph->nodes[*graph->find(to + i, 1).begin()].after;
    require(adds ? after.insert(first).second : after.erase(first));
  }
}

hipError_t create_user_object(void** object, void* value, void (*destroy)(void*), unsigned references,
                              unsigned flags) {
  return serve("hipUserObjectCreate", Kind::Fallible, [&] {
    require(object && destroy && references && flags == hipUserObjectNoDestructorSync);
    if (references > 1) fatal("only user objects with one reference are implemented");
    *object = user_objects.add(std::shared_ptr<UserObject>(new UserObject{value, destroy}));
  });
}

hipError_t retain_user_object(void* graph, void* object, unsigned references, unsigned flags) {
  return serve("hipGraphRetainUserObject", Kind::Plain, [&] {
    if (references != 1 || flags != hipGraphUserObjectMove) fatal("only the move of one reference is implemented");
    graphs.get(graph)->objects.push_back(user_objects.get(object));
    user_objects.remove(object);
  });
}

}  // namespace

HIP_API_SINCE(5, 3, hipUserObjectCreate, create_user_object);
HIP_API_SINCE(5, 3, hipGraphRetainUserObject, retain_user_object);

std::shared_ptr<Graph> graph_of(void* handle) { return graphs.get(handle); }

Nodes Graph::find(void* const* handles, size_t count) const {
  require(handles || !count);
  Nodes found;
  for (size_t i = 0; i < count; i++) {
    auto node = std::find_if(nodes.rbegin(), nodes.rend(), [&](const Node& it) { return it.handle == handles[i]; });
    require(node != nodes.rend() && found.insert(nodes.rend() - node - 1).second);
  }
  return found;
}

void Capture::add(size_t branch, Work work) {
  require(!is_invalid, hipErrorStreamCaptureInvalidated);
  auto& [stream, frontier, _] = branches[branch];
  graph->nodes.push_back({Graph::Node::Captured, frontier, branch, stream->device, std::move(work)});
  frontier = {graph->nodes.size() - 1};
}

void Capture::follow(const std::shared_ptr<Capture>& capture, const std::shared_ptr<Stream>& stream,
                     const Nodes& nodes) {
  require(!capture->is_invalid, hipErrorStreamCaptureInvalidated);
  if (!stream->capture) join(capture, stream);
  if (stream->capture != capture) stream->capture->invalidate(hipErrorStreamCaptureMerge);
  capture->branches[stream->branch].frontier.insert(nodes.begin(), nodes.end());
}

void Capture::invalidate(hipError_t error) {
  is_invalid = true;
  throw error;
}

void forbid_during_capture() {
  if (thread_mode == CaptureMode::Relaxed) return;
  bool is_forbidden = false;
  for (const auto& capture : captures) {
    bool is_protected = capture->thread == std::this_thread::get_id()
                            ? capture->mode != CaptureMode::Relaxed
                            : capture->mode == CaptureMode::Global && thread_mode == CaptureMode::Global;
    if (is_protected) capture->is_invalid = is_forbidden = true;
  }
  require(!is_forbidden, hipErrorStreamCaptureUnsupported);
}

HIP_API hipError_t hipThreadExchangeStreamCaptureMode(CaptureMode* mode) {
  return serve(__func__, Kind::Plain, [&] {
    require(mode && is_valid(*mode));
    std::swap(*mode, thread_mode);
  });
}

HIP_API hipError_t hipStreamBeginCapture(void* handle, CaptureMode mode) {
  return serve(__func__, Kind::Fallible, [&] {
    require(handle, hipErrorStreamCaptureUnsupported);
    require(is_valid(mode));
    auto stream = stream_of(handle);
    require(!stream->capture, hipErrorIllegalState);
    auto capture = captures.emplace_back(std::make_shared<Capture>());
    capture->id = ++latest_capture_id;
    capture->mode = mode;
    capture->thread = std::this_thread::get_id();
    capture->graph = std::make_shared<Graph>();
    capture->graph_handle = graphs.add(capture->graph);
    join(capture, stream);
  });
}

HIP_API hipError_t hipStreamEndCapture(void* handle, void** graph) {
  return serve(__func__, Kind::Plain, [&] {
    require(graph);
    *graph = nullptr;
    require(handle, hipErrorIllegalState);
    auto stream = stream_of(handle);
    auto capture = stream->capture;
    require(capture != nullptr, hipErrorIllegalState);
    require(stream->branch == 0, hipErrorStreamCaptureUnmatched);
    require(capture->mode == CaptureMode::Relaxed || capture->thread == std::this_thread::get_id(),
            hipErrorStreamCaptureWrongThread);
    bool is_whole = is_rejoined(*capture);
    for (Capture::Branch& branch : std::exchange(capture->branches, {})) branch.stream->capture.reset();
    captures.erase(std::find(captures.begin(), captures.end(), capture));
    capture->graph.reset();
    if (capture->is_invalid || !is_whole) graphs.remove(capture->graph_handle);
    require(!capture->is_invalid, hipErrorStreamCaptureInvalidated);
    require(is_whole, hipErrorStreamCaptureUnjoined);
    *graph = capture->graph_handle;
  });
}

HIP_API hipError_t hipStreamGetCaptureInfo(void* stream, CaptureStatus* status, unsigned long long* id) {
  return serve(__func__, Kind::Plain, [&] { describe_capture(stream, status, id, nullptr, nullptr, nullptr); });
}

HIP_API hipError_t hipStreamGetCaptureInfo_v2(void* stream, CaptureStatus* status, unsigned long long* id,
                                              void** graph, void* const** nodes, size_t* count) {
  return serve(__func__, Kind::Plain, [&] { describe_capture(stream, status, id, graph, nodes, count); });
}

HIP_API hipError_t hipStreamUpdateCaptureDependencies(void* handle, void** nodes, size_t count, unsigned flags) {
  return serve(__func__, Kind::Fallible, [&] {
    require(flags <= hipStreamSetCaptureDependencies);
    auto stream = stream_of(handle);
    require(stream->capture != nullptr, hipErrorIllegalState);
    Nodes named = stream->capture->graph->find(nodes, count);
    Nodes& frontier = stream->capture->branches[stream->branch].frontier;
    if (flags == hipStreamSetCaptureDependencies) stream->capture->dropped.merge(std::exchange(frontier, {}));
    frontier.merge(named);
  });
}

HIP_API hipError_t hipGraphAddEventWaitNode(void** node, void* graph, void* const* after, size_t count, void* event) {
  return serve(__func__, Kind::Fallible, [&] { add_event_node(node, graph, after, count, event, Graph::Node::Wait); });
}

HIP_API hipError_t hipGraphAddEventRecordNode(void** node, void* graph, void* const* after, size_t count,
                                              void* event) {
  return serve(__func__, Kind::Fallible,
               [&] { add_event_node(node, graph, after, count, event, Graph::Node::Record); });
}

struct HostCall {
  void (*function)(void*);
  void* argument;
};

HIP_API hipError_t hipGraphAddHostNode(void** node, void* handle, void* const* after, size_t count, const HostCall* call) {
  return serve(__func__, Kind::Fallible, [&] {
    require(node && call && call->function);
    auto graph = graphs.get(handle);
    Graph::Node added{Graph::Node::Host, graph->find(after, count)};
    added.work = [call = *call] { call.function(call.argument); };
    *node = graph->nodes.emplace_back(added).handle;
  });
}

HIP_API hipError_t hipGraphAddDependencies(void* graph, void* const* from, void* const* to, size_t count) {
  return serve(__func__, Kind::Fallible, [&] { change_edges(graph, from, to, count, true); });
}

HIP_API hipError_t hipGraphRemoveDependencies(void* graph, void* const* from, void* const* to, size_t count) {
  return serve(__func__, Kind::Plain, [&] { change_edges(graph, from, to, count, false); });
}

HIP_API hipError_t hipGraphGetNodes(void* graph, void** nodes, size_t* count) {
  return serve(__func__, Kind::Plain, [&] {
    require(count);
    if (nodes) fatal("hipGraphGetNodes only counts");
    *count = graphs.get(graph)->nodes.size();
  });
}

HIP_API hipError_t hipGraphDestroy(void* graph) {
  return serve(__func__, Kind::Plain, [&] { graphs.remove(graph); });
}

}  // namespace stand_in
