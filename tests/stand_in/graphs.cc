// Stream capture, and the replay of what was captured.
#include <algorithm>
#include <utility>

#include "streams.h"

namespace stand_in {
namespace {

enum CaptureStatus : int { None, Active, Invalidated };

// A graph, with a stream for each branch but the first, so that branches run side by side.
struct Executable {
  Graph graph;
  int device;
  std::map<size_t, Stream> sides;
  Point last;
};

Handles<Graph> graphs(&live.graphs, hipErrorInvalidValue);
Handles<Executable> executables(&live.graphs, hipErrorInvalidValue);
auto& captures = *new std::vector<std::shared_ptr<Capture>>;
unsigned long long latest_capture_id;
thread_local CaptureMode thread_mode = CaptureMode::Global;

bool is_valid(CaptureMode mode) { return mode >= CaptureMode::Global && mode <= CaptureMode::Relaxed; }

void join(const std::shared_ptr<Capture>& capture, const std::shared_ptr<Stream>& stream) {
  stream->capture = capture;
  stream->branch = capture->branches.size();
  capture->branches.push_back({stream, {}});
  for (Capture::Branch& branch : capture->branches) branch.clock.resize(capture->branches.size());
}

// Whether the first branch has waited for all the work of the others.
bool is_rejoined(const Capture& capture) {
  for (size_t i = 0; i < capture.branches.size(); i++)
    if (capture.branches[0].clock[i] != capture.branches[i].clock[i]) return false;
  return true;
}

void replay(Executable& executable, Stream& stream) {
  // Replays of one graph never overlap, whichever streams they are on.
  stream.enqueue(nullptr, {executable.last});
  Point start = stream.last;
  std::map<size_t, std::vector<Point>> done;
  for (const Graph::Node& node : executable.graph.nodes) {
    std::vector<Point> after{start};
    for (size_t branch = 0; branch < node.after.size(); branch++)
      if (node.after[branch]) after.push_back(done[branch][node.after[branch] - 1]);
    Stream& runner = node.branch ? executable.sides.at(node.branch) : stream;
    runner.enqueue(node.work, std::move(after));
    done[node.branch].push_back(runner.last);
  }
  for (const auto& [branch, side] : executable.sides) stream.enqueue(nullptr, {side.last});
  executable.last = stream.last;
}

void* instantiate(void* handle) {
  auto executable = std::make_shared<Executable>();
  executable->graph = *graphs.get(handle);
  const auto& nodes = executable->graph.nodes;
  executable->device = nodes.empty() ? current_device() : nodes[0].device;
  for (const Graph::Node& node : nodes) {
    require(node.device == executable->device, hipErrorNotSupported);
    if (node.branch) executable->sides.try_emplace(node.branch, node.device, false);
  }
  return executables.add(executable);
}

}  // namespace

void Capture::add(size_t branch, Work work) {
  require(!is_invalid, hipErrorStreamCaptureInvalidated);
  auto& [stream, clock] = branches[branch];
  graph.nodes.push_back({branch, stream->device, clock, std::move(work)});
  clock[branch]++;
}

void Capture::follow(const std::shared_ptr<Capture>& capture, const std::shared_ptr<Stream>& stream,
                     const Clock& clock) {
  require(!capture->is_invalid, hipErrorStreamCaptureInvalidated);
  if (!stream->capture) join(capture, stream);
  if (stream->capture != capture) stream->capture->invalidate(hipErrorStreamCaptureMerge);
  Clock& mine = capture->branches[stream->branch].clock;
  for (size_t i = 0; i < clock.size(); i++) mine[i] = std::max(mine[i], clock[i]);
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
    require(!capture->is_invalid, hipErrorStreamCaptureInvalidated);
    require(is_whole, hipErrorStreamCaptureUnjoined);
    *graph = graphs.add(std::make_shared<Graph>(std::move(capture->graph)));
  });
}

HIP_API hipError_t hipStreamGetCaptureInfo(void* handle, CaptureStatus* status, unsigned long long* id) {
  return serve(__func__, Kind::Plain, [&] {
    require(status);
    auto capture = handle ? stream_of(handle)->capture : nullptr;
    *status = !capture ? None : capture->is_invalid ? Invalidated : Active;
    if (id && *status == Active) *id = capture->id;
  });
}

HIP_API hipError_t hipGraphInstantiateWithFlags(void** executable, void* graph, unsigned long long flags) {
  return serve(__func__, Kind::Fallible, [&] {
    require(executable && flags == 0);
    *executable = instantiate(graph);
  });
}

HIP_API hipError_t hipGraphLaunch(void* handle, void* stream_handle) {
  return serve(__func__, Kind::Fallible, [&] {
    auto executable = executables.get(handle);
    auto stream = stream_of(stream_handle);
    if (stream->capture) stream->capture->invalidate(hipErrorStreamCaptureUnsupported);
    require(executable->graph.nodes.empty() || stream->device == executable->device);
    replay(*executable, *stream);
  });
}

HIP_API hipError_t hipGraphDestroy(void* graph) {
  return serve(__func__, Kind::Plain, [&] { graphs.remove(graph); });
}

HIP_API hipError_t hipGraphExecDestroy(void* executable) {
  return serve(__func__, Kind::Plain, [&] { executables.remove(executable); });
}

}  // namespace stand_in
