/* Suspension, as vLLM's sleep mode uses it. */

#include "client.h"

static uint64_t figure(ncclComm_t comm, ncclCommMemStat_t which) {
    uint64_t value = UINT64_MAX;
    OK(ncclCommMemStats(comm, which, &value));
    return value;
}

ON_EVERY_RANK(a_suspended_rank_refuses_calls_until_it_resumes) {
    int *data = upload(me->stream, INTS(1));
    ncclWindow_t window;
    FAILS(ncclCommResume(me->comm), ncclInvalidUsage, "not suspended");
    meet();
    FAILS(ncclCommSuspend(me->comm, 2), ncclInvalidArgument, "NCCL_SUSPEND_MEM");
    OK(ncclCommSuspend(me->comm, 0));
    CHECK(figure(me->comm, ncclStatGpuMemSuspended) == 0);

    for (int round = 0, sum = RANKS; round < 2; round++, sum *= RANKS) {
        meet();
        OK(ncclAllReduce(data, data, 1, ncclInt, ncclSum, me->comm, me->stream));
        OK(ncclCommSuspend(me->comm, NCCL_SUSPEND_MEM));
        CHECK(figure(me->comm, ncclStatGpuMemSuspended) == 1);
        FAILS(ncclAllReduce(data, data, 1, ncclInt, ncclSum, me->comm, me->stream), ncclInvalidUsage, "suspended");
        FAILS(ncclSend(data, 1, ncclInt, (me->rank + 1) % RANKS, me->comm, me->stream), ncclInvalidUsage, "suspended");
        FAILS(ncclCommWindowRegister(me->comm, data, 4, &window, 0), ncclInvalidUsage, "suspended");
        meet();
        FAILS(ncclCommSuspend(me->comm, NCCL_SUSPEND_MEM), ncclInvalidUsage, "already suspended");
        OK(state_of(me->comm));
        OK(ncclCommResume(me->comm));
        CHECK(figure(me->comm, ncclStatGpuMemSuspended) == 0 && holds(me->stream, data, INTS(sum)));
    }
    /* It is destroyed in that state. */
    OK(ncclCommSuspend(me->comm, NCCL_SUSPEND_MEM));
}

ON_EVERY_RANK(the_figures_of_memory_add_up_and_outlast_a_suspend) {
    uint64_t total = figure(me->comm, ncclStatGpuMemTotal), value;
    CHECK((total > 0) == on_gpu());
    OK(ncclCommSuspend(me->comm, NCCL_SUSPEND_MEM));
    CHECK(figure(me->comm, ncclStatGpuMemSuspend) + figure(me->comm, ncclStatGpuMemPersist) == total);
    FAILS(ncclCommMemStats(me->comm, 4, &value), ncclInvalidArgument, "ncclCommMemStat_t");
    meet();
    CHECK(ncclCommMemStats(me->comm, ncclStatGpuMemTotal, NULL) == ncclInvalidArgument);
}

SCENARIO(one_thread_suspends_and_resumes_all_ranks_in_a_group) {
    ncclComm_t comms[RANKS];
    void *streams[RANKS];
    for (int rank = 0; rank < RANKS; rank++) streams[rank] = use_device(rank);
    OK(ncclCommInitAll(comms, RANKS, ALL_DEVICES));
    for (int turn = 0; turn < 3; turn++) {
        OK(ncclGroupStart());
        for (int r = 0; r < RANKS; r++) OK(turn == 0 ? ncclCommSuspend(comms[r], NCCL_SUSPEND_MEM) : ncclCommResume(comms[r]));
        if (turn < 2) OK(ncclGroupEnd());
        if (turn == 2) FAILS(ncclGroupEnd(), ncclInvalidUsage, "not suspended");
        for (int r = 0; r < RANKS; r++) CHECK(figure(comms[r], ncclStatGpuMemSuspended) == (turn == 0));
    }

    /* A call that was accepted before the suspend must not run after it. */
    OK(ncclGroupStart());
    for (int r = 0; r < RANKS; r++) OK(convokeBarrier(comms[r], streams[r]));
    for (int r = 0; r < RANKS; r++) OK(ncclCommSuspend(comms[r], NCCL_SUSPEND_MEM));
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "is suspended");
}
