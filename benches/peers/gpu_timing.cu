// Times a library with the NCCL C ABI on NVIDIA GPUs, and checks every element that it delivers.
// A thread per rank; rank r is on GPU r modulo their number. compare.py builds and runs it.
//
//   gpu_timing LIBRARY [ranks=2] [calls=all_reduce,all_gather] [sizes=1024,65536] [type=f32|bf16|f16]
//              [offset=ELEMENTS] [in_place=1] [windows=1] [peer_access=0] [hosts=2] [pause_ms=50] [compress=1] [group=30]
//
// A size is that of the largest buffer, in bytes. With `windows`, buffers come from ncclMemAlloc and are
// registered, which is NCCL's fastest mode. Each row has the call, the size, and microseconds per call
// when launched one by one and when replayed from a graph: the median of five repeats.
// With `peer_access=0`, ranks talk through host memory, and so over PCIe even if they share a GPU.
// With `hosts`, the ranks pose as that many hosts, each with its own copy of the library, and talk over TCP.
// With `compress`, convoke carries large sums in int8, and they are checked against its bound.
// With `pause_ms`, each repeat is one call, after that long a silence.
// With `group`, each repeat is one group of that many calls.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <map>
#include <span>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#define MUST(call) \
  if (int code = (int)(call)) fprintf(stderr, "%s failed with %d\n", #call, code), _exit(1)

enum Call { kAllReduce, kAllGather, kReduceScatter, kBroadcast, kAllToAll, kSendReceive };
const std::vector<std::string> kCalls = {"all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all", "send_receive"};
enum Type { kF16 = 6, kF32 = 7, kBf16 = 9 };
constexpr int kSum = 0, kRepeats = 5;
struct UniqueId { char bytes[128]; };

// That of the thread's host.
thread_local void* library;

template <class... Arguments> int nccl(void* function, Arguments... arguments) {
  return ((int (*)(Arguments...))function)(arguments...);
}
#define NCCL(name, ...) \
  do { static thread_local void* function = dlsym(library, #name); MUST(function ? nccl(function __VA_OPT__(, ) __VA_ARGS__) : -1); } while (0)

// One rank's view of one case. Every call moves `ranks` blocks of `block` elements.
struct Case {
  Call call;
  Type type;
  int rank, ranks;
  size_t block;
  char *input, *output;
  unsigned seed;
  float tolerance;

  __host__ __device__ size_t size() const { return type == kF32 ? 4 : 2; }
  __host__ __device__ size_t inputs() const { return call == kAllGather ? block : block * ranks; }
  __host__ __device__ size_t outputs() const { return call == kReduceScatter ? block : block * ranks; }

  // Whole numbers so small that sums are exact in every type and in any order.
  __device__ float value(int of, size_t i) const { return ((unsigned)i * 2654435761u + seed + of * 0x9e3779b9u) >> 28; }

  __device__ float expected(size_t i) const {
    if (call == kAllGather) return value(i / block, i % block);
    if (call == kBroadcast) return value(0, i);
    if (call == kAllToAll) return value(i / block, rank * block + i % block);
    if (call == kSendReceive) return value((rank + ranks - 1) % ranks, i);
    float sum = 0;
    for (int of = 0; of < ranks; of++) sum += value(of, call == kAllReduce ? i : rank * block + i);
    return sum;
  }

  void enqueue(void* comm, cudaStream_t stream) const {
    size_t all = block * ranks;
    if (call == kAllReduce) NCCL(ncclAllReduce, input, output, all, type, kSum, comm, stream);
    if (call == kAllGather) NCCL(ncclAllGather, input, output, block, type, comm, stream);
    if (call == kReduceScatter) NCCL(ncclReduceScatter, input, output, block, type, kSum, comm, stream);
    if (call == kBroadcast) NCCL(ncclBroadcast, input, output, all, type, 0, comm, stream);
    if (call == kAllToAll) NCCL(ncclAlltoAll, input, output, block, type, comm, stream);
    if (call != kSendReceive) return;
    NCCL(ncclGroupStart);
    NCCL(ncclSend, input, all, type, (rank + 1) % ranks, comm, stream);
    NCCL(ncclRecv, output, all, type, (rank + ranks - 1) % ranks, comm, stream);
    NCCL(ncclGroupEnd);
  }
};

#define FOR_EACH(i, count) for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)

__global__ void fill(Case it) {
  FOR_EACH(i, it.inputs()) {
    if (it.type == kF32) ((float*)it.input)[i] = it.value(it.rank, i);
    if (it.type == kF16) ((__half*)it.input)[i] = it.value(it.rank, i);
    if (it.type == kBf16) ((__nv_bfloat16*)it.input)[i] = it.value(it.rank, i);
  }
}

__global__ void count_wrong(Case it, unsigned* wrong) {
  FOR_EACH(i, it.outputs()) {
    float found = it.type == kF32 ? ((float*)it.output)[i] : it.type == kF16 ? (float)((__half*)it.output)[i] : (float)((__nv_bfloat16*)it.output)[i];
    if (!(fabsf(found - it.expected(i)) <= it.tolerance)) atomicAdd(wrong, 1);
  }
}

double now_us() { return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

std::map<std::string, std::string> options = {
    {"ranks", "2"}, {"calls", "all_reduce,all_gather,reduce_scatter"}, {"sizes", "1024,16384,262144,4194304,67108864,536870912"},
    {"type", "f32"}, {"offset", "0"}, {"in_place", "0"}, {"windows", "0"}, {"peer_access", "1"},
    {"hosts", "1"}, {"pause_ms", ""}, {"compress", "0"}, {"group", "0"}};

size_t number(const char* option) { return std::stoull(options.at(option)); }

std::vector<std::string> list(const char* option) {
  std::vector<std::string> items;
  std::stringstream text(options.at(option));
  for (std::string item; std::getline(text, item, ',');) items.push_back(item);
  return items;
}

int host_of(int rank) { return rank * number("hosts") / number("ranks"); }

void name_host(int host) { setenv("NCCL_HOSTID", std::to_string(host).c_str(), 1); }

class Rank {
 public:
  Rank(int rank, UniqueId id, std::barrier<>& all) : rank_(rank), ranks_(number("ranks")), all_(all) {
    int gpus;
    MUST(cudaGetDeviceCount(&gpus));
    MUST(cudaSetDevice(rank % gpus));
    MUST(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    MUST(cudaMalloc(&wrong_, sizeof *wrong_));
    size_t bytes = 0;
    for (auto& size : list("sizes")) bytes = std::max<size_t>(bytes, (std::stoull(size) | 0x1fffff) + 0x200001);
    for (char*& buffer : buffers_) {
      if (number("windows")) NCCL(ncclMemAlloc, &buffer, bytes);
      else MUST(cudaMalloc(&buffer, bytes));
    }
    size_t free_before, free_after, total;
    settle();
    MUST(cudaMemGetInfo(&free_before, &total));
    settle();
    // convoke reads the variable as an init begins, so the hosts take turns.
    if (number("hosts") > 1) {
      usleep(300'000 * host_of(rank));
      if (rank == 0 || host_of(rank - 1) != host_of(rank)) name_host(host_of(rank));
      usleep(50'000);
    }
    double start = now_us();
    NCCL(ncclCommInitRank, &comm_, ranks_, id, rank);
    settle();
    double took = now_us() - start;
    MUST(cudaMemGetInfo(&free_after, &total));
    if (rank == 0) printf("# init %.1f ms, %.1f MiB a rank\n", took / 1e3, (free_before - free_after) / 1048576.0 / ((ranks_ + gpus - 1) / gpus));
    void* window;
    if (number("windows")) for (char* buffer : buffers_) NCCL(ncclCommWindowRegister, comm_, buffer, bytes, &window, 1);
  }

  ~Rank() { NCCL(ncclCommDestroy, comm_); }

  void run(Call call, size_t bytes) {
    Case it = {call, options["type"] == "f32" ? kF32 : options["type"] == "f16" ? kF16 : kBf16, rank_, ranks_};
    // The bound on compressed sums, whose inputs here are below 16.
    it.tolerance = number("compress") ? ranks_ * 15 / 60.0f : 0;
    it.block = bytes / it.size() / ranks_;
    it.input = buffers_[0] + number("offset") * it.size();
    it.output = buffers_[1] + number("offset") * it.size();
    size_t own = rank_ * it.block * it.size();
    if (number("in_place") && call == kAllGather) it.input = it.output + own;
    else if (number("in_place")) it.output = it.input + (call == kReduceScatter ? own : 0);

    bool is_fast = number("peer_access") && number("hosts") == 1;
    int calls = !options["pause_ms"].empty() ? 1 : is_fast ? (bytes <= 4 << 20 ? 100 : 10) : std::clamp<int>((32 << 20) / bytes, 2, 50);
    int group = number("group");
    if (group) calls = group;
    auto launch = [&] {
      if (group) NCCL(ncclGroupStart);
      for (int i = 0; i < calls; i++) it.enqueue(comm_, stream_);
      if (group) NCCL(ncclGroupEnd);
    };
    double launched = timed(it, launch) / calls;
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    MUST(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal));
    launch();
    MUST(cudaStreamEndCapture(stream_, &graph));
    MUST(cudaGraphInstantiate(&replay, graph));
    MUST(cudaGraphUpload(replay, stream_));
    double replayed = timed(it, [&] { MUST(cudaGraphLaunch(replay, stream_)); }) / calls;
    MUST(cudaGraphExecDestroy(replay));
    MUST(cudaGraphDestroy(graph));
    if (rank_ == 0) printf("%s %zu %.2f %.2f\n", kCalls[call].c_str(), bytes, launched, replayed), fflush(stdout);
    settle();
  }

 private:
  void settle() {
    MUST(cudaStreamSynchronize(stream_));
    all_.arrive_and_wait();
  }

  // The first repeat warms up. Calls in place feed on each other, so there one more call is checked.
  double timed(Case it, auto work) {
    std::vector<double> times;
    for (int repeat = 0; repeat <= kRepeats; repeat++) {
      it.seed = seed_ = seed_ * 1664525u + 1013904223u;
      fill<<<256, 256, 0, stream_>>>(it);
      MUST(cudaMemsetAsync(wrong_, 0, sizeof *wrong_, stream_));
      settle();
      if (!options["pause_ms"].empty()) usleep(1000 * number("pause_ms")), all_.arrive_and_wait();
      double start = now_us();
      work();
      settle();
      if (repeat > 0) times.push_back(now_us() - start);
      all_.arrive_and_wait();
      if (number("in_place")) fill<<<256, 256, 0, stream_>>>(it), it.enqueue(comm_, stream_), settle();
      unsigned wrong;
      count_wrong<<<256, 256, 0, stream_>>>(it, wrong_);
      MUST(cudaMemcpyAsync(&wrong, wrong_, sizeof wrong, cudaMemcpyDeviceToHost, stream_));
      settle();
      if (wrong) fprintf(stderr, "%s: %u wrong elements on rank %d\n", kCalls[it.call].c_str(), wrong, rank_), _exit(1);
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
  }

  int rank_, ranks_;
  std::barrier<>& all_;
  cudaStream_t stream_;
  void* comm_;
  char* buffers_[2];
  unsigned *wrong_, seed_ = 1;
};

// NCCL ignores NCCL_P2P_DISABLE between ranks of one GPU. So its transport for peer access is made to decline. That
// transport is a writable struct, which starts with its name and the function that says whether it can connect.
void turn_off_peer_access() {
  setenv("NCCL_P2P_DISABLE", "1", 1);
  if (dlsym(library, "convokeBarrier")) return;
  struct Transport { char name[8]; int (*can_connect)(int*); };
  link_map* map;
  MUST(dlinfo(library, RTLD_DI_LINKMAP, &map));
  auto* file = (const Elf64_Ehdr*)map->l_addr;
  std::vector<Transport*> found;
  for (auto& segment : std::span((const Elf64_Phdr*)(map->l_addr + file->e_phoff), file->e_phnum)) {
    if (segment.p_type != PT_LOAD || !(segment.p_flags & PF_W)) continue;
    for (size_t at = segment.p_vaddr & ~size_t(7); at + sizeof(Transport) <= segment.p_vaddr + segment.p_filesz; at += 8)
      if (auto* transport = (Transport*)(map->l_addr + at); std::string_view(transport->name, 8) == std::string_view("P2P\0\0\0\0", 8))
        found.push_back(transport);
  }
  MUST(found.size() != 1);
  found[0]->can_connect = [](int* answer) { return *answer = 0; };
}

// NCCL reads NCCL_HOSTID once, so each host gets a copy of the file, which makes its first communicator here.
void* load_for(int host, const char* file) {
  std::filesystem::path path = file;
  if (number("hosts") > 1) {
    path = std::filesystem::temp_directory_path() / ("timed-" + std::to_string(getpid()) + "-" + std::to_string(host));
    std::filesystem::copy_file(file, path);
  }
  if (!(library = dlopen(path.c_str(), RTLD_NOW))) fprintf(stderr, "%s\n", dlerror()), _exit(1);
  if (!number("peer_access")) turn_off_peer_access();
  if (number("hosts") == 1) return library;
  std::filesystem::remove(path);
  name_host(host);
  void* comm;
  MUST(nccl(dlsym(library, "ncclCommInitAll"), &comm, 1, nullptr));
  MUST(nccl(dlsym(library, "ncclCommDestroy"), comm));
  return library;
}

int main(int argc, char** argv) {
  if (argc < 2) return fprintf(stderr, "usage: gpu_timing LIBRARY [OPTION=VALUE ...]\n"), 2;
  for (std::string word : std::vector<std::string>(argv + 2, argv + argc)) {
    std::string name = word.substr(0, word.find('='));
    if (!options.contains(name) || name == word) return fprintf(stderr, "cannot read the option %s\n", word.c_str()), 2;
    options[name] = word.substr(name.size() + 1);
  }
  // Ranks that share a GPU wait for each other in kernels, so each needs a hardware queue.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  if (number("compress")) setenv("CONVOKE_COMPRESS", "int8", 1);
  MUST(cudaFree(nullptr));
  std::vector<void*> libraries(number("hosts"));
  for (int host = libraries.size(); host--;) libraries[host] = load_for(host, argv[1]);
  UniqueId id;
  NCCL(ncclGetUniqueId, &id);
  std::barrier<> all(number("ranks"));
  std::vector<std::jthread> threads;
  for (size_t index = 0; index < number("ranks"); index++) {
    threads.emplace_back([&, index] {
      library = libraries[host_of(index)];
      Rank rank(index, id, all);
      for (auto& name : list("calls")) {
        size_t call = std::find(kCalls.begin(), kCalls.end(), name) - kCalls.begin();
        MUST(call == kCalls.size());
        for (auto& size : list("sizes")) rank.run(Call(call), std::stoull(size));
      }
    });
  }
}
