// Exits from the main thread while two other threads are in and out of the HIP runtime.
//
//   exit_race MOMENT MICROSECONDS LIBRARY...
//
// The libraries are loaded in order. If one of them has the NCCL C ABI, the threads make and destroy
// communicators on two GPUs; if not, they call HIP unguarded. The exit comes MICROSECONDS after MOMENT:
// `cold`, when the first call begins, or `warm`, when the first round has ended.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { THREADS = 2, GPUS = 2, EXIT_SECONDS = 20 };

static int (*host_malloc)(void**, size_t, unsigned), (*host_free)(void*);
static int (*init_all)(void**, int, const int*), (*destroy)(void*);
static _Atomic bool has_begun, is_warm, is_exiting;

static int use_hip(void) {
  void* memory;
  int error = host_malloc(&memory, 4096, 0);
  return error ? error : host_free(memory);
}

static int use_communicators(void) {
  void* ranks[GPUS];
  int error = init_all(ranks, GPUS, NULL);
  for (int i = 0; i < GPUS && !error; i++) error = destroy(ranks[i]);
  return error;
}

static void* churn(void* unused) {
  for (has_begun = true;;) {
    int error = init_all ? use_communicators() : use_hip();
    if (!error) is_warm = true;
    else if (is_exiting) usleep(100);
    else fprintf(stderr, "a round failed with %d before the exit\n", error), _exit(3);
  }
  return unused;
}

// Stands for the exit work of other libraries, during which threads outlive the runtime.
static void linger(void) { usleep(50000); }

static long microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

int main(int argc, char** argv) {
  if (argc < 4) return fputs("usage: exit_race cold|warm MICROSECONDS LIBRARY...\n", stderr), 2;
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  atexit(linger);
  for (int i = 3; i < argc; i++)
    if (!dlopen(argv[i], RTLD_NOW | RTLD_GLOBAL)) return fprintf(stderr, "%s\n", dlerror()), 2;
  host_malloc = dlsym(RTLD_DEFAULT, "hipHostMalloc");
  host_free = dlsym(RTLD_DEFAULT, "hipHostFree");
  init_all = dlsym(RTLD_DEFAULT, "ncclCommInitAll");
  destroy = dlsym(RTLD_DEFAULT, "ncclCommDestroy");

  long start = microseconds();
  for (int i = 0; i < THREADS; i++)
    if (pthread_create(&(pthread_t){0}, NULL, churn, NULL)) return 2;
  _Atomic bool* moment = strcmp(argv[1], "cold") == 0 ? &has_begun : &is_warm;
  while (!*moment) usleep(100);
  printf("the moment came after %ld us\n", microseconds() - start);

  usleep(atol(argv[2]));
  alarm(EXIT_SECONDS);
  is_exiting = true;
  exit(0);
}
