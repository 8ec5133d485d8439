#include "client.h"

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static struct {
    const char *name;
    void (*body)(void);
} scenarios[128];
static size_t scenario_count;

/* What ranks share, even if they are processes. */
static struct {
    pthread_barrier_t barrier;
    ncclUniqueId id;
} *shared;
static void (*thread_body)(Rank *), (*rank_body)(Rank *);

int main(int argc, char **argv) {
    for (size_t index = 0; index < scenario_count; index++) {
        if (argc == 1) {
            puts(scenarios[index].name);
        } else if (strcmp(argv[1], scenarios[index].name) == 0) {
            scenarios[index].body();
            return 0;
        }
    }
    CHECK(argc == 1);
}

void add_scenario(const char *name, void (*body)(void)) {
    CHECK(scenario_count < sizeof scenarios / sizeof *scenarios);
    scenarios[scenario_count].name = name;
    scenarios[scenario_count++].body = body;
}

void fail(const char *file, int line, const char *what) {
    fprintf(stderr, "%s:%d: failed: %s\nthe latest error: %s\n", file, line, what, ncclGetLastError(NULL));
    _exit(1);
}

static void *start_thread(void *rank) {
    Rank me = {.rank = (intptr_t)rank, .stream = use_device((intptr_t)rank)};
    thread_body(&me);
    return NULL;
}

static void run_threads(void) {
    pthread_t threads[RANKS];
    for (intptr_t rank = 0; rank < RANKS; rank++) {
        CHECK(pthread_create(&threads[rank], NULL, start_thread, (void *)rank) == 0);
    }
    for (int rank = 0; rank < RANKS; rank++) pthread_join(threads[rank], NULL);
}

/* The first to fail ends the parent, and that ends the others. */
static void run_processes(void) {
    for (intptr_t rank = 0; rank < RANKS; rank++) {
        if (fork() != 0) continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        start_thread((void *)rank);
        exit(0);
    }
    for (int ended = 0, status; ended < RANKS; ended++) CHECK(wait(&status) > 0 && status == 0);
}

void on_threads(void (*body)(Rank *)) {
    pthread_barrierattr_t across_processes;
    pthread_barrierattr_init(&across_processes);
    pthread_barrierattr_setpshared(&across_processes, PTHREAD_PROCESS_SHARED);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrier_init(&shared->barrier, &across_processes, RANKS);
    thread_body = body;
    (getenv("RANKS_ARE_PROCESSES") ? run_processes : run_threads)();
}

static void join_and_run(Rank *me) {
    OK(ncclCommInitRank(&me->comm, RANKS, shared_id(me), me->rank));
    rank_body(me);
    OK(ncclCommDestroy(me->comm));
}

void on_ranks(void (*body)(Rank *)) {
    rank_body = body;
    on_threads(join_and_run);
}

void meet(void) { pthread_barrier_wait(&shared->barrier); }

ncclUniqueId shared_id(const Rank *me) {
    meet();
    if (me->rank == 0) OK(ncclGetUniqueId(&shared->id));
    meet();
    return shared->id;
}

ncclResult_t state_of(ncclComm_t comm) {
    ncclResult_t state;
    OK(ncclCommGetAsyncError(comm, &state));
    return state;
}

ncclResult_t settle(ncclComm_t comm) {
    while (state_of(comm) == ncclInProgress) usleep(1000);
    return state_of(comm);
}

void check_works(ncclComm_t comm, void *stream, int rank, int ranks) {
    int told_rank, told_ranks, *buffer = upload(stream, INTS(1 << rank));
    OK(ncclCommUserRank(comm, &told_rank));
    OK(ncclCommCount(comm, &told_ranks));
    CHECK(told_rank == rank && told_ranks == ranks);
    OK(ncclAllReduce(buffer, buffer, 1, ncclInt, ncclSum, comm, stream));
    CHECK(holds(stream, buffer, INTS((1 << ranks) - 1)));
    OK(state_of(comm));
    OK(ncclMemFree(buffer));
}
