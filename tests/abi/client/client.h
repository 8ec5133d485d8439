/* What the scenarios share: checks, ranks as threads, and buffers on whichever device CONVOKE_DEVICE names. */

#pragma once

#include <convoke.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define RANKS 3

/* Defines a scenario, which `client NAME` runs. */
#define SCENARIO(name)                                                                     \
    static void name(void);                                                                \
    __attribute__((constructor)) static void add_##name(void) { add_scenario(#name, name); } \
    static void name(void)

/* Defines a scenario that every rank of a new communicator runs, on a thread of its own. */
#define ON_EVERY_RANK(name)                   \
    static void name##_rank(Rank *me);        \
    SCENARIO(name) { on_ranks(name##_rank); } \
    static void name##_rank(Rank *me)

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == ncclSuccess)
/* The call returns `code`, and the process's latest error mentions `words`.
 * Ranks that are threads must meet before one of them causes another error. */
#define FAILS(call, code, words) CHECK((call) == (code) && strstr(ncclGetLastError(NULL), words))

/* A list of ints, as an address and a length. */
#define INTS(...) (int[]){__VA_ARGS__}, sizeof((int[]){__VA_ARGS__}) / sizeof(int)

typedef struct {
    int rank;
    ncclComm_t comm;
    void *stream;
} Rank;

void add_scenario(const char *name, void (*body)(void));
_Noreturn void fail(const char *file, int line, const char *what);

bool on_gpu(void);
/* The number of a rank's GPU, or -1 on the host. Ranks share GPUs if there are too few. */
int device_of(int rank);
#define ALL_DEVICES ((int[RANKS]){device_of(0), device_of(1), device_of(2)})
/* Makes a rank's GPU the thread's current one, and returns a new stream of it. On the host, returns null. */
void *use_device(int rank);
void synchronize(void *stream);
/* Between these two, the stream's calls are recorded in a graph, which the second returns. GPUs only. */
void begin_capture(void *stream);
void *end_capture(void *stream);
void replay(void *graph, void *stream);
void destroy_graph(void *graph);
/* A buffer of the current device that holds `values`. */
int *upload(void *stream, const int *values, size_t count);
void overwrite(void *stream, int *buffer, const int *values, size_t count);
/* Waits for the stream, and compares. */
bool holds(void *stream, const int *buffer, const int *values, size_t count);

/* Runs `body` on RANKS threads, each with its device and stream. `on_ranks` gives each a communicator too, and
 * destroys the one that it has in the end. With RANKS_ARE_PROCESSES set, each is the thread of a new process. */
void on_threads(void (*body)(Rank *));
void on_ranks(void (*body)(Rank *));
/* A barrier of those threads, and an id that they all get. */
void meet(void);
ncclUniqueId shared_id(const Rank *me);

ncclResult_t state_of(ncclComm_t comm);
/* Polls until the communicator is no longer in progress. */
ncclResult_t settle(ncclComm_t comm);
/* Checks the communicator's size and this rank's number, and that an all-reduce works. */
void check_works(ncclComm_t comm, void *stream, int rank, int ranks);
