/* Each argument of each call reaches its place. The arithmetic has tests of its own. */

#include "client.h"

#define ON_ME me->comm, me->stream
#define UPLOAD(...) upload(me->stream, INTS(__VA_ARGS__))
#define HOLDS(buffer, ...) CHECK(holds(me->stream, buffer, INTS(__VA_ARGS__)))

ON_EVERY_RANK(reductions_follow_their_operator) {
    int r = me->rank, *in = UPLOAD(r + 5, 10 * r, -r), *out = UPLOAD(0, 0, 0);
    const struct {
        ncclRedOp_t op;
        int first;
    } cases[] = {{ncclSum, 18}, {ncclProd, 210},    {ncclMax, 7},      {ncclMin, 5},
                 {ncclAvg, 6},  {convokeBitAnd, 4}, {convokeBitOr, 7}, {convokeBitXor, 4}};
    for (size_t index = 0; index < sizeof cases / sizeof *cases; index++) {
        OK(ncclAllReduce(in, out, 1, ncclInt, cases[index].op, ON_ME));
        HOLDS(out, cases[index].first, 0);
    }
    OK(ncclReduceScatter(in, out, 1, ncclInt, ncclSum, ON_ME));
    HOLDS(out, (int[]){18, 30, -3}[r], 0);
    OK(ncclReduce(in, r == 2 ? out : NULL, 3, ncclInt, ncclMax, 2, ON_ME));
    if (r == 2) HOLDS(out, 7, 20, 0);
    OK(ncclAllReduceWithBias(in, out, 2, ncclInt, ncclSum, ON_ME, UPLOAD(100, r)));
    HOLDS(out, 118, 30 + r);
}

ON_EVERY_RANK(copies_put_each_block_in_its_place) {
    int r = me->rank, *in = UPLOAD(10 * r, 10 * r + 1, 10 * r + 2), *out = UPLOAD(-1, -1, -1);
    OK(ncclScatter(r == 1 ? in : NULL, out, 1, ncclInt, 1, ON_ME));
    HOLDS(out, 10 + r, -1);
    OK(ncclGather(in + 1, r == 2 ? out : NULL, 1, ncclInt, 2, ON_ME));
    if (r == 2) HOLDS(out, 1, 11, 21);
    OK(ncclAlltoAll(in, out, 1, ncclInt, ON_ME));
    HOLDS(out, r, 10 + r, 20 + r);
    OK(ncclBroadcast(in, out, 3, ncclInt, 1, ON_ME));
    HOLDS(out, 10, 11, 12);
    OK(ncclAllToAll(in, out, 4, ncclChar, ON_ME));
    HOLDS(out, r, 10 + r, 20 + r);
    OK(ncclAllGather(in + 2, out, 2, ncclHalf, ON_ME));
    HOLDS(out, 2, 12, 22);
    OK(ncclAllGather(NULL, NULL, 0, ncclDouble, ON_ME));
    OK(convokeBarrier(ON_ME));
    OK(ncclBcast(in, 2, ncclInt, 2, ON_ME));
    HOLDS(in, 20, 21, 10 * r + 2);
}

ON_EVERY_RANK(blocks_may_be_uneven_or_empty) {
    const size_t r = me->rank, counts[] = {2, 0, 1};
    int *in = UPLOAD(10 * r, 10 * r + 1, 10 * r + 2), *out = UPLOAD(-1, -1, -1, -1, -1, -1);
    OK(convokeReduceScatterv(in, out, counts, ncclInt, ncclSum, ON_ME));
    HOLDS(out, (int[]){30, -1, 36}[r], (int[]){33, -1, -1}[r], -1);
    OK(convokeAllGatherv(in, out, counts, ncclInt, ON_ME));
    HOLDS(out, 0, 1, 20, -1);

    /* Rank j gets j elements from each rank, in reverse order of rank. */
    const size_t sent[] = {0, 1, 2}, from[] = {99, 0, 1}, got[] = {r, r, r}, to[] = {2 * r, r, 0};
    for (int spelling = 0; spelling < 2; spelling++) {
        overwrite(me->stream, out, INTS(-1, -1, -1, -1, -1, -1));
        OK((spelling ? ncclAlltoAllv : ncclAllToAllv)(in, sent, from, out, got, to, ncclInt, ON_ME));
        if (r == 0) HOLDS(out, -1);
        if (r == 1) HOLDS(out, 20, 10, 0, -1);
        if (r == 2) HOLDS(out, 21, 22, 11, 12, 1, 2);
    }
}

ON_EVERY_RANK(sums_are_premultiplied_by_host_and_device_scalars) {
    int factor = me->rank + 1, *scalar = UPLOAD(0), *in = UPLOAD(1, 10, 100), *out = UPLOAD(0, 0, 0);
    ncclRedOp_t early, late;
    OK(ncclRedOpCreatePreMulSum(&early, &factor, ncclInt, ncclScalarHostImmediate, me->comm));
    OK(ncclRedOpCreatePreMulSum(&late, scalar, ncclInt, ncclScalarDevice, me->comm));
    factor = 0;
    overwrite(me->stream, scalar, INTS(7));
    OK(ncclAllReduce(in, out, 3, ncclInt, early, ON_ME));
    HOLDS(out, 6, 60, 600);
    OK(convokeReduceScatterv(in, out, (size_t[]){1, 1, 1}, ncclInt, early, ON_ME));
    HOLDS(out, (int[]){6, 60, 600}[me->rank]);

    OK(ncclGroupStart());
    OK(ncclAllReduce(in, out, 3, ncclInt, late, ON_ME));
    OK(ncclRedOpDestroy(late, me->comm));
    OK(ncclGroupEnd());
    HOLDS(out, 21, 210, 2100);
    CHECK(ncclAllReduce(in, out, 3, ncclInt, late, ON_ME) == ncclInvalidArgument);
    CHECK(ncclAllReduce(in, out, 3, ncclFloat, early, ON_ME) == ncclInvalidArgument);
    CHECK(ncclRedOpDestroy(ncclSum, me->comm) == ncclInvalidArgument);
}

ON_EVERY_RANK(sends_and_receives_of_nested_groups_progress_together) {
    int r = me->rank, before = (r + RANKS - 1) % RANKS, *in = UPLOAD(r, 10 + r), *out = UPLOAD(-1, -1);
    OK(ncclGroupStart());
    OK(ncclGroupStart());
    OK(ncclRecv(out, 1, ncclInt, before, ON_ME));
    OK(ncclRecv(out + 1, 1, ncclInt, r, ON_ME));
    OK(ncclGroupEnd());
    HOLDS(out, -1, -1);
    OK(ncclSend(in, 1, ncclInt, (r + 1) % RANKS, ON_ME));
    OK(ncclSend(in + 1, 1, ncclInt, r, ON_ME));
    OK(ncclGroupEnd());
    HOLDS(out, before, 10 + r);
}

ON_EVERY_RANK(a_request_ends_only_when_its_peers_have_come) {
    int done, *data = UPLOAD(me->rank);
    convokeRequest_t request;
    if (me->rank != 0) meet();
    OK(ncclGroupStart());
    OK(ncclAllReduce(data, data, 1, ncclInt, ncclSum, ON_ME));
    OK(convokeGroupEndAsync(&request));
    OK(convokeRequestTest(request, &done));
    if (!done) OK(convokeRequestTestWithin(request, 1000, &done));
    if (me->rank == 0) {
        CHECK(done == on_gpu());
        meet();
    }
    while (!done) OK(convokeRequestTest(request, &done));
    OK(convokeRequestWait(request));
    HOLDS(data, 3);
    CHECK(convokeRequestWait(request) == (request ? ncclInvalidArgument : ncclSuccess));

    OK(ncclGroupStart());
    OK(ncclAllReduce(data, data, 1, ncclInt, ncclSum, ON_ME));
    OK(convokeGroupEndWithin(&request, UINT64_MAX));
    CHECK(request == NULL);
    HOLDS(data, 9);
}

/* The header of the version that we report lacks these. */
typedef struct {
    size_t size;
    unsigned magic, version;
    void *hints[6], *event;
} CallConfig;
typedef ncclResult_t Plain(void *, void *, size_t, int, ncclComm_t, void *, CallConfig *);
typedef ncclResult_t WithOne(void *, void *, size_t, int, int, ncclComm_t, void *, CallConfig *);
Plain ncclAllGatherConfig, ncclAlltoAllConfig;
WithOne ncclAllReduceConfig, ncclBroadcastConfig, ncclGatherConfig, ncclReduceScatterConfig, ncclScatterConfig;
ncclResult_t ncclReduceConfig(void *, void *, size_t, int, int, int, ncclComm_t, void *, CallConfig *);

ON_EVERY_RANK(calls_with_a_config_do_what_the_plain_ones_do) {
    CallConfig config = {.size = sizeof config, .magic = NCCL_API_MAGIC, .version = 23207};
    int r = me->rank, *in = UPLOAD(10 * r, 10 * r + 1, 10 * r + 2), *out = UPLOAD(0, 0, 0);
    OK(ncclAllGatherConfig(in, out, 1, ncclInt, ON_ME, NULL));
    HOLDS(out, 0, 10, 20);
    OK(ncclAllReduceConfig(in, out, 3, ncclInt, ncclMax, ON_ME, &config));
    HOLDS(out, 20, 21, 22);
    OK(ncclAlltoAllConfig(in, out, 1, ncclInt, ON_ME, &config));
    HOLDS(out, r, 10 + r, 20 + r);
    OK(ncclBroadcastConfig(in, out, 3, ncclInt, 1, ON_ME, &config));
    HOLDS(out, 10, 11, 12);
    OK(ncclGatherConfig(in, out, 1, ncclInt, 1, ON_ME, &config));
    if (r == 1) HOLDS(out, 0, 10, 20);
    OK(ncclReduceConfig(in, out, 3, ncclInt, ncclSum, 1, ON_ME, &config));
    if (r == 1) HOLDS(out, 30, 33, 36);
    OK(ncclReduceScatterConfig(in, out, 1, ncclInt, ncclMin, ON_ME, &config));
    HOLDS(out, r);
    OK(ncclScatterConfig(in, out, 1, ncclInt, 2, ON_ME, &config));
    HOLDS(out, 20 + r);
    config.event = &config;
    FAILS(ncclAllGatherConfig(in, out, 1, ncclInt, ON_ME, &config), ncclInvalidUsage, "launchCompletionEvent");
}

/* These replace the C library's, to count. */
static _Thread_local size_t allocations;
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *malloc(size_t size) { return allocations++, __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return allocations++, __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { return allocations++, __libc_realloc(old, size); }

SCENARIO(a_warm_call_allocates_nothing) {
    ncclUniqueId id;
    ncclComm_t comm;
    int data = 1;
    OK(ncclGetUniqueId(&id));
    size_t before = allocations;
    /* The stand-in allocates for each launch, so this is a host rank on any machine. */
    OK(convokeCommInitRank(&comm, 1, id, 0, "host", 0, NULL));
    OK(pncclAllReduce(&data, &data, 1, ncclInt, ncclSum, comm, NULL));
    CHECK(allocations > before);
    before = allocations;
    for (int call = 0; call < 100; call++) OK(ncclAllReduce(&data, &data, 1, ncclInt, ncclSum, comm, NULL));
    CHECK(allocations == before);
}
