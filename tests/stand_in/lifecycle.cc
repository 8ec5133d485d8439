// The way into every call, and the runtime's beginning and end.
//
// Like HIP's, the teardown has two parts: a static destructor registered at load, and one
// registered by the first init. Where HIP would crash now and then, this aborts every time.
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <system_error>
#include <thread>
#include <utility>

#include "queue.h"
#include "runtime.h"
#include "settings.h"

namespace stand_in {

std::mutex state;
Live live;

namespace {

// Sequentially consistent: of a call that begins and a teardown that begins, one sees the other.
std::atomic<int> calls_in_flight;
std::atomic<bool> is_torn_down;
std::atomic<const char*> latest_call;
// The process that first used the runtime. A forked child has none of its threads.
std::atomic<pid_t> owner;

thread_local hipError_t last_error;

constexpr std::pair<const char*, long Live::*> kCounts[] = {
    {"allocations", &Live::allocations}, {"pinned", &Live::pinned}, {"imports", &Live::imports},
    {"streams", &Live::streams},         {"events", &Live::events}, {"graphs", &Live::graphs},
    {"modules", &Live::modules},
};

void report() {
  std::string line = "stand-in: live";
  for (auto [kind, count] : kCounts) line += std::string(" ") + kind + "=" + std::to_string(live.*count);
  fprintf(stderr, "%s\n", line.c_str());
}

struct Teardown {
  ~Teardown() {
    if (owner && owner != getpid()) return;
    if (is_torn_down.exchange(true)) return;
    if (calls_in_flight) fatal("teardown began with a call in flight (the latest: %s)", latest_call.load());
    if (!owner) return;
    {
      std::lock_guard lock(state);
      if (!drain_all_within(std::chrono::seconds(1))) {
        fputs("stand-in: teardown is waiting for a kernel that still runs\n", stderr);
        drain_all();
      }
      if (settings().report) report();
    }
    // HIP's teardown takes a while, in which other threads go on calling.
    usleep(2000);
  }
} registered_at_load;

void initialise(const char* function) {
  if (settings().is_hip_5() && !strcmp(function, "hipInit")) require(!settings().cards.empty(), hipErrorInvalidDevice);
  else require(!settings().visible.empty(), hipErrorNoDevice);
  static Teardown registered_by_first_init;
}

// One of STAND_IN_HANG, STAND_IN_SLOW and STAND_IN_FAIL.
class Fault {
 public:
  constexpr Fault(Calls Settings::* calls, const char* verb) : calls(calls), verb(verb) {}

  bool strikes(const char* function, Kind kind) {
    const auto& [name, number] = settings().*calls;
    if (name.empty() ? kind != Kind::Fallible || !number : name != function) return false;
    long nth = ++seen;
    if (nth == (number ? number : 1)) fprintf(stderr, "stand-in: %s in %s\n", verb, function);
    return !number || nth == number;
  }

 private:
  Calls Settings::* calls;
  const char* verb;
  std::atomic<long> seen{0};
};

Fault hang(&Settings::hang, "hanging"), slow(&Settings::slow, "slow"), fail(&Settings::fail, "failing");

void enter(const char* function, Kind kind) {
  latest_call = function;
  if (settings().trace) fprintf(stderr, "stand-in: call of %s\n", function);
  calls_in_flight++;
  if (is_torn_down) fatal("%s was called after teardown began", function);
  pid_t me = getpid(), first = 0;
  if (kind != Kind::Inert && !owner.compare_exchange_strong(first, me) && first != me)
    fatal("%s was called in a forked child", function);
  if (hang.strikes(function, kind))
    for (;;) pause();
  if (slow.strikes(function, kind))
    std::this_thread::sleep_for(std::chrono::milliseconds(settings().slow_ms));
}

}  // namespace

hipError_t serve(const char* function, Kind kind, const std::function<void()>& body) {
  enter(function, kind);
  hipError_t outcome = hipSuccess;
  try {
    require(!fail.strikes(function, kind), hipErrorOutOfMemory);
    if (kind != Kind::Inert) initialise(function);
    std::lock_guard lock(state);
    body();
  } catch (hipError_t error) {
    outcome = error;
  } catch (const std::bad_alloc&) {
    outcome = hipErrorOutOfMemory;
  }
  if (outcome == hipErrorContextIsDestroyed && settings().has_hip(7, 0) && strcmp(function, "hipModuleLaunchKernel"))
    fatal("%s got a stream that does not exist, on which HIP 7 faults", function);
  if (outcome != hipSuccess && outcome != hipErrorNotReady) last_error = outcome;
  if (outcome == hipSuccess && kind != Kind::Inert && !settings().has_hip(7, 0)) last_error = hipSuccess;
  calls_in_flight--;
  return outcome;
}

void fatal(const char* format, ...) {
  char message[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  fprintf(stderr, "stand-in: %s\n", message);
  abort();
}

bool start_thread(std::function<void()> body) try {
  std::thread([body = std::move(body)] {
    pthread_setname_np(pthread_self(), "stand-in");
    body();
  }).detach();
  return true;
} catch (const std::system_error&) {
  return false;
}

void* new_handle() {
  static uintptr_t latest = 0x5741'0000'0000;
  return reinterpret_cast<void*>(latest += 64);
}

HIP_API hipError_t hipInit(unsigned flags) {
  return serve(__func__, Kind::Fallible, [&] { require(flags == 0 || settings().is_hip_5()); });
}

HIP_API hipError_t hipRuntimeGetVersion(int* version) {
  return serve(__func__, Kind::Inert, [&] {
    require(version);
    constexpr int kBuilds[] = {21153, 42134, 51831};
    int major = settings().hip_version;
    *version = (major * 100 + settings().hip_minor) * 100'000 + kBuilds[major - 5];
  });
}

HIP_API const char* hipGetErrorName(hipError_t error) {
  serve(__func__, Kind::Inert, [] {});
  return name_of(error);
}

HIP_API hipError_t hipGetLastError() {
  hipError_t error = hipSuccess;
  serve(__func__, Kind::Inert, [&] { error = std::exchange(last_error, hipSuccess); });
  return error;
}

HIP_API long stand_in_live(const char* kind) {
  std::lock_guard lock(state);
  if (!strcmp(kind, "bytes")) return live.bytes;
  for (auto [name, count] : kCounts)
    if (!strcmp(kind, name)) return live.*count;
  fatal("stand_in_live knows no \"%s\"", kind);
}

}  // namespace stand_in
