// Executable graphs, and their launches.
#include "settings.h"
#include "streams.h"

namespace stand_in {
namespace {

// A graph, with a stream for each branch but the first, so that branches run side by side.
struct Executable {
  Graph graph;
  // Each node comes after those that it depends on.
  std::vector<size_t> order;
  int device = -1;
  std::map<size_t, Stream> sides;
  Point last;
};

Handles<Executable> executables(&live.graphs, hipErrorInvalidValue);

// Orders the nodes, the oldest first where there is a choice, and gives those that were added by hand a branch.
void schedule(Executable& executable) {
  auto& nodes = executable.graph.nodes;
  std::vector<std::vector<size_t>> followers(nodes.size());
  std::vector<size_t> missing;
  Nodes ready;
  for (size_t at = 0; at < nodes.size(); at++) {
    for (size_t earlier : nodes[at].after) followers[earlier].push_back(at);
    if (!missing.emplace_back(nodes[at].after.size())) ready.insert(at);
  }
  while (!ready.empty())
    for (size_t later : followers[executable.order.emplace_back(ready.extract(ready.begin()).value())])
      if (!--missing[later]) ready.insert(later);
  require(executable.order.size() == nodes.size());

  for (auto at = executable.order.rbegin(); at != executable.order.rend(); at++) {
    Graph::Node& node = nodes[*at];
    if (node.type == Graph::Node::Captured) continue;
    if (!followers[*at].empty()) node.branch = nodes[followers[*at][0]].branch;
    else if (!node.after.empty()) node.branch = nodes[*node.after.rbegin()].branch;
  }
}

void* instantiate(void* handle) {
  auto executable = std::make_shared<Executable>();
  executable->graph = *graph_of(handle);
  if (!settings().has_hip(6, 2)) executable->graph.objects.clear();
  schedule(*executable);
  for (const Graph::Node& node : executable->graph.nodes) {
    if (node.type != Graph::Node::Captured) continue;
    require(executable->device < 0 || node.device == executable->device, hipErrorNotSupported);
    executable->device = node.device;
    if (node.branch) executable->sides.try_emplace(node.branch, node.device, false);
  }
  return executables.add(executable);
}

std::shared_ptr<Event> event_of_node(const Graph::Node& node) try {
  return event_of(node.event);
} catch (hipError_t) {
  fatal("a graph was launched whose event has been destroyed");
}

void replay(Executable& executable, Stream& stream) {
  // Replays of one graph never overlap, whichever streams they are on.
  stream.enqueue(nullptr, {executable.last});
  Point start = stream.last;
  std::vector<Point> done(executable.order.size());
  for (size_t at : executable.order) {
    const Graph::Node& node = executable.graph.nodes[at];
    std::vector<Point> after{start};
    for (size_t earlier : node.after) after.push_back(done[earlier]);
    if (node.type == Graph::Node::Wait) after.push_back(event_of_node(node)->point);
    Stream& runner = node.branch ? executable.sides.at(node.branch) : stream;
    runner.enqueue(node.work, std::move(after));
    done[at] = runner.last;
    if (node.type == Graph::Node::Record) event_of_node(node)->point = runner.last;
  }
  for (const auto& [branch, side] : executable.sides) stream.enqueue(nullptr, {side.last});
  // A launch holds the user objects until it has ended.
  stream.enqueue([objects = executable.graph.objects] {});
  executable.last = stream.last;
}

}  // namespace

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
    require(executable->device < 0 || stream->device == executable->device);
    replay(*executable, *stream);
  });
}

HIP_API hipError_t hipGraphExecDestroy(void* executable) {
  return serve(__func__, Kind::Plain, [&] { executables.remove(executable); });
}

}  // namespace stand_in
