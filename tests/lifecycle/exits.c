// A program that ends while convoke is busy:  exits LIBRARY SCENARIO [SEED]
//
// Every scenario ends with the status OWN_STATUS. The library is loaded by hand, so that an exit handler can
// be older than it, and so that it can be closed.
#define _GNU_SOURCE
#include <convoke.h>
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { OWN_STATUS = 7, RANKS = 2, COUNT = 1 << 17 };

int hipStreamCreateWithPriority(void** stream, unsigned flags, int priority);
int hipStreamBeginCapture(void* stream, int mode);
int hipStreamEndCapture(void* stream, void** graph);
int hipGraphInstantiateWithFlags(void** executable, void* graph, unsigned long long flags);
int hipGraphLaunch(void* executable, void* stream);
int hipGraphDestroy(void* graph);
int hipGraphExecDestroy(void* executable);

#define CALL(from, function, ...) ((typeof(&function))dlsym(from, #function))(__VA_ARGS__)
#define NCCL(...) CALL(library, __VA_ARGS__)
#define HIP(...) CALL(dlopen("libamdhip64.so.6", RTLD_NOW), __VA_ARGS__)
#define MUST(call) ((call) == 0 ? (void)0 : fail(#call))

typedef struct {
  ncclComm_t ranks[RANKS];
  void* buffers[RANKS];
} Job;

static void* library;
static bool on_gpu;
static unsigned seed;
static Job job;

static void fail(const char* call) {
  fprintf(stderr, "%s failed: %s\n", call, NCCL(ncclGetLastError, NULL));
  _exit(1);
}

static void spawn(void* (*body)(void*), void* argument) {
  pthread_t thread;
  MUST(pthread_create(&thread, NULL, body, argument));
  MUST(pthread_detach(thread));
}

static ncclResult_t create(Job* job) {
  ncclResult_t result = NCCL(ncclCommInitAll, job->ranks, RANKS, NULL);
  for (int i = 0; i < RANKS && !result; i++) result = NCCL(ncclMemAlloc, &job->buffers[i], COUNT * sizeof(float));
  return result;
}

static ncclResult_t sum_on(Job* job, int rank, size_t count, void* stream) {
  void* buffer = job->buffers[rank];
  return NCCL(ncclAllReduce, buffer, buffer, count, ncclFloat, ncclSum, job->ranks[rank], stream);
}

static ncclResult_t sum(Job* job, size_t count) {
  NCCL(ncclGroupStart);
  for (int i = 0; i < RANKS; i++) sum_on(job, i, count, NULL);
  return NCCL(ncclGroupEnd);
}

static void start(void) {
  MUST(create(&job));
  MUST(sum(&job, 7));
}

static void destroy(void) {
  for (int i = 0; i < RANKS; i++) MUST(NCCL(ncclCommDestroy, job.ranks[i]));
  puts("destroyed");
}

static void* call_alone(void* unused) {
  sum_on(&job, 0, COUNT, NULL);
  return NULL;
}

// Leaves rank 0 in a call that rank 1 never makes.
static void waiting(void) {
  start();
  if (on_gpu) MUST(sum_on(&job, 0, COUNT, NULL));
  else spawn(call_alone, NULL);
  usleep(20000);
}

static void* exit_soon(void* unused) {
  usleep(20000);
  exit(OWN_STATUS);
}

static void from_thread(void) {
  start();
  spawn(exit_soon, NULL);
  call_alone(NULL);
  for (;;) pause();
}

static void* join_alone(void* unused) {
  ncclUniqueId id;
  MUST(NCCL(ncclGetUniqueId, &id));
  NCCL(ncclCommInitRank, &job.ranks[0], RANKS, id, 0);
  return NULL;
}

// The handle is written before the wait for the other rank begins.
static void in_init(void) {
  spawn(join_alone, NULL);
  while (!*(volatile ncclComm_t*)&job.ranks[0]) usleep(1000);
}

static void in_group(void) {
  start();
  MUST(NCCL(ncclGroupStart));
  MUST(sum_on(&job, 0, COUNT, NULL));
}

static void closed(void) {
  waiting();
  MUST(dlclose(library));
}

static void use_and_destroy(void) {
  MUST(sum(&job, COUNT));
  destroy();
}

static void newer_handler(void) {
  start();
  atexit(use_and_destroy);
}

// `main` registers this before it loads the library.
static void older_handler(void) {
  MUST(sum(&job, 7) == ncclSuccess);
  destroy();
}

// Launches a graph with a call of rank 0 that rank 1 never makes. Returns the executable, which is all that is left.
static void* replay(Job* job, void (*before)(void)) {
  void *stream, *graph, *executable;
  MUST(HIP(hipStreamCreateWithPriority, &stream, 1, 0));
  MUST(HIP(hipStreamBeginCapture, stream, 0));
  MUST(sum_on(job, 0, COUNT, stream));
  MUST(HIP(hipStreamEndCapture, stream, &graph));
  MUST(HIP(hipGraphInstantiateWithFlags, &executable, graph, 0));
  MUST(HIP(hipGraphDestroy, graph));
  if (before) before();
  MUST(HIP(hipGraphLaunch, executable, stream));
  return executable;
}

static void live_graph(void) {
  start();
  replay(&job, NULL);
}

static void destroy_first(void) { MUST(NCCL(ncclCommDestroy, job.ranks[0])); }

static void stale_graph(void) {
  start();
  replay(&job, destroy_first);
}

// The exit ends the replay, so the runtime calls the library back while the barrier runs, or after it.
static void ending_graph(void) {
  start();
  MUST(HIP(hipGraphExecDestroy, replay(&job, NULL)));
}

// Exits on SIGUSR1, which the test sends once the driver proxy is freeing.
static void freeing(void) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGUSR1);
  sigprocmask(SIG_BLOCK, &signals, NULL);
  start();
  destroy();
  sigwait(&signals, &(int){0});
}

static void forked(void) {
  int status;
  waiting();
  atexit(destroy);
  if (fork() == 0) exit(0);
  MUST(wait(&status) < 0 || status);
  for (int i = 0; i < RANKS; i++) MUST(NCCL(ncclCommAbort, job.ranks[i]));
  memset(job.ranks, 0, sizeof job.ranks);
}

// Lets go of everything while a kernel still runs, twice.
static void shut_down(void) {
  for (int round = 0; round < 2; round++) {
    start();
    if (on_gpu) MUST(sum_on(&job, 0, COUNT, NULL));
    for (int i = 0; i < RANKS; i++) MUST(NCCL(ncclMemFree, job.buffers[i]));
    MUST(NCCL(convokeShutdown));
  }
}

static void failed_init(void) {
  MUST(NCCL(ncclCommInitAll, job.ranks, RANKS, (int[]){0, 0}) == ncclSuccess);
  fprintf(stderr, "init failed: %s\n", NCCL(ncclGetLastError, NULL));
}

// The stress. Errors are to be expected once the exit has begun, and a thread just carries on.
static atomic_uint steps;
static _Atomic(ncclComm_t) latest;
// No barrier covers the program's own calls of the runtime, so they and the exit take turns.
static pthread_mutex_t own_calls = PTHREAD_MUTEX_INITIALIZER;

// Leaves a replay waiting, whose graph either lives on or ends with it.
static void leave_graph(Job* own, bool ends) {
  pthread_mutex_lock(&own_calls);
  void* executable = replay(own, NULL);
  if (ends) MUST(HIP(hipGraphExecDestroy, executable));
  pthread_mutex_unlock(&own_calls);
}

static void* churn(void* own_seed) {
  for (unsigned dice = (size_t)own_seed;; steps++) {
    Job own = {0};
    bool works = create(&own) == ncclSuccess;
    bool replays = works && on_gpu && rand_r(&dice) % 2;
    if (replays) leave_graph(&own, rand_r(&dice) % 4);
    latest = own.ranks[rand_r(&dice) % RANKS];
    steps++;
    for (int calls = rand_r(&dice) % 3; works && !replays && calls > 0; calls--, steps++)
      sum(&own, rand_r(&dice) % 2 ? 7 : COUNT / 8);
    bool aborts = replays || rand_r(&dice) % 2;
    if (works && aborts && on_gpu) sum_on(&own, 0, 7, NULL);
    for (int i = 0; i < RANKS; i++) aborts ? NCCL(ncclCommAbort, own.ranks[i]) : NCCL(ncclCommDestroy, own.ranks[i]);
    for (int i = 0; i < RANKS; i++) NCCL(ncclMemFree, own.buffers[i]);
  }
  return NULL;
}

static void* exit_at_random(void* unused) {
  for (unsigned step = rand_r(&seed) % 10; steps < step; usleep(100))
    if (rand_r(&seed) % 200 == 0) NCCL(ncclCommAbort, latest);
  usleep(rand_r(&seed) % (1 << rand_r(&seed) % 14));
  pthread_mutex_lock(&own_calls);
  exit(OWN_STATUS);
}

static void stress(void) {
  // Only the main thread may exit while a runtime is first initialised.
  bool from_main = rand_r(&seed) % 2;
  if (!from_main) start();
  spawn(churn, (void*)(size_t)rand_r(&seed));
  if (from_main) exit_at_random(NULL);
  spawn(exit_at_random, NULL);
  for (;;) pause();
}

#define SCENARIO(name) {#name, name}
static const struct {
  const char* name;
  void (*run)(void);
} scenarios[] = {
    {"live", start},       {"older_handler", waiting}, SCENARIO(newer_handler), SCENARIO(waiting),
    SCENARIO(from_thread), SCENARIO(in_init),          SCENARIO(in_group),      SCENARIO(closed),
    SCENARIO(live_graph),  SCENARIO(stale_graph),      SCENARIO(freeing),       SCENARIO(forked),
    SCENARIO(shut_down),   SCENARIO(failed_init),      SCENARIO(stress),        SCENARIO(ending_graph),
};

int main(int count, char** arguments) {
  if (count < 3) return 2;
  on_gpu = strcmp(getenv("CONVOKE_DEVICE"), "host") != 0;
  seed = count > 3 ? atoi(arguments[3]) * 2654435761u : 0;
  if (!strcmp(arguments[2], "older_handler")) atexit(older_handler);
  if (!(library = dlopen(arguments[1], RTLD_NOW))) return puts(dlerror()), 2;
  for (size_t i = 0; i < sizeof scenarios / sizeof *scenarios; i++)
    if (!strcmp(arguments[2], scenarios[i].name)) return scenarios[i].run(), OWN_STATUS;
  return 2;
}
