// A C program that starts ranks on two GPUs and ends. mod.rs explains the arguments and the output.
#include <nccl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { GPUS = 2, STATUS = 42, FAILED = 1, BROKEN = 99 };

// The program calls HIP itself if the process starts with it.
__attribute__((weak)) int hipSetDevice(int), hipGetDevice(int*), hipDeviceSynchronize(void);

static ncclComm_t ranks[GPUS];
static void* buffers[GPUS];
static const char* ending;
static _Thread_local bool has_chosen_last_gpu;

static bool ends_by(const char* name) { return strcmp(ending, name) == 0; }

static void check(bool holds, const char* what) {
  if (!holds) fprintf(stderr, "%s failed: %s\n", what, ncclGetLastError(NULL)), _Exit(BROKEN);
}

static void early_handler(void) { puts("early handler"); }

static void late_handler(void) {
  int device;
  if (has_chosen_last_gpu) {
    check(hipGetDevice(&device) == 0 && device == GPUS - 1, "keeping the current device");
    check(hipDeviceSynchronize() == 0, "hipDeviceSynchronize");
  }
  for (int i = 0; i < GPUS; i++) check(!ranks[i] || ncclCommDestroy(ranks[i]) == ncclSuccess, "ncclCommDestroy");
  puts("late handler");
}

static void* start(void* unused) {
  if (ends_by("error")) {
    check(ncclCommInitAll(ranks, GPUS, (int[]){0, GPUS}) != ncclSuccess, "refusing a GPU that is not there");
    atexit(late_handler);
    exit(FAILED);
  }
  for (int i = 0; i < GPUS; i++) {
    check(!hipSetDevice || hipSetDevice(i) == 0, "hipSetDevice");
    check(ncclMemAlloc(&buffers[i], sizeof(float)) == ncclSuccess, "ncclMemAlloc");
  }
  check(ncclCommInitAll(ranks, GPUS, NULL) == ncclSuccess, "ncclCommInitAll");
  return unused;
}

static void work(void) {
  ncclGroupStart();
  for (int i = 0; i < GPUS; i++) ncclAllReduce(buffers[i], buffers[i], 1, ncclFloat, ncclSum, ranks[i], NULL);
  check(ncclGroupEnd() == ncclSuccess, "ncclAllReduce");
  has_chosen_last_gpu = hipSetDevice && hipSetDevice(GPUS - 1) == 0;
  atexit(late_handler);
}

static void* work_and_exit(void* unused) { work(), exit(STATUS); }
static void* only_exit(void* unused) { exit(STATUS); }

static void* call_hip_and_exit(void* unused) {
  check(hipSetDevice(GPUS - 1) == 0 && hipDeviceSynchronize() == 0, "calling HIP");
  exit(STATUS);
}

static void on_another_thread(void* (*body)(void*)) {
  pthread_t thread;
  check(pthread_create(&thread, NULL, body, NULL) == 0 && pthread_join(thread, NULL) == 0, "a thread");
}

int main(int argc, char** argv) {
  check(argc == 3, "reading the arguments");
  ending = argv[2];
  atexit(early_handler);
  puts("buffered");
  if (strcmp(argv[1], "main") == 0) start(NULL);
  else on_another_thread(start);

  if (ends_by("exit-on-another")) on_another_thread(work_and_exit);
  work();
  if (ends_by("exit-on-a-bystander")) on_another_thread(only_exit);
  if (ends_by("exit-on-a-caller-of-hip")) on_another_thread(call_hip_and_exit);
  if (ends_by("exit")) exit(STATUS);
  return STATUS;
}
