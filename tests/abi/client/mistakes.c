/* What callers get wrong, and what they ask for in vain. */

#include <dlfcn.h>

#include "client.h"

#define REFUSED(call, words) FAILS(call, ncclInvalidArgument, words)

SCENARIO(refused_arguments_leave_the_communicator_usable) {
    void *stream = use_device(0);
    int *data = upload(stream, INTS(1, 2, 3));
    const size_t none[] = {0}, one[] = {1}, huge[] = {SIZE_MAX};
    ncclUniqueId zeros = {{0}};
    ncclComm_t comm, other;
    ncclRedOp_t op;
    CHECK(*ncclGetLastError(NULL) == '\0');
    OK(ncclCommInitAll(&comm, 1, NULL));
    REFUSED(ncclAllReduce(data, data, 1, ncclNumTypes, ncclSum, comm, stream), "12 is not an ncclDataType_t");
    REFUSED(ncclAllReduce(data, data, 1, ncclInt, ncclNumOps, comm, stream), "operator 5");
    REFUSED(ncclAllReduce(data, data, 1, ncclInt, INT_MIN, comm, stream), "operator -2147483648");
    REFUSED(ncclAllReduce(data, data, 1, ncclFloat, convokeBitOr, comm, stream), "integer");
    REFUSED(ncclAllReduce(NULL, data, 1, ncclInt, ncclSum, comm, stream), "null");
    REFUSED(ncclAllReduce(data, data, SIZE_MAX, ncclInt, ncclSum, comm, stream), "cannot exceed");
    REFUSED(ncclBcast(data, 1, ncclInt, -1, comm, stream), "root is -1");
    REFUSED(ncclSend(data, 1, ncclInt, 1, comm, stream), "peer is 1");
    REFUSED(ncclAlltoAllv(data, one, none, data, one, NULL, ncclInt, comm, stream), "rdispls is null");
    REFUSED(ncclAlltoAllv(data, one, huge, data, one, one, ncclInt, comm, stream), "beyond any memory");
    REFUSED(ncclAlltoAllv(NULL, one, one, data, one, one, ncclInt, comm, stream), "null");
    REFUSED(ncclRedOpCreatePreMulSum(&op, data, ncclInt, 2, comm), "ncclScalarResidence_t");
    REFUSED(ncclCommCount(comm, NULL), "count is null");
    REFUSED(ncclCommShrink(comm, INTS(0), &other, NULL, 0), "excluded");
    REFUSED(ncclCommShrink(comm, NULL, 1, &other, NULL, 0), "excludeRanksList is null");
    REFUSED(ncclCommInitRank(&other, 1, zeros, 0), "not a unique id");
    if (!on_gpu()) REFUSED(convokeBarrier(comm, &comm), "host rank");
    check_works(comm, stream, 0, 1);
}

SCENARIO(stale_and_foreign_handles_are_errors) {
    ncclComm_t stale, comm;
    int count;
    OK(ncclCommInitAll(&stale, 1, NULL));
    OK(ncclCommDestroy(stale));
    OK(ncclCommInitAll(&comm, 1, NULL));
    REFUSED(ncclCommCount(stale, &count), "no longer exists");
    const char *text = ncclGetLastError(NULL);
    REFUSED(ncclCommAbort(stale), "no longer exists");
    REFUSED(ncclCommDestroy((ncclComm_t)&count), "not a communicator");
    REFUSED(convokeBarrier(NULL, NULL), "null");
    REFUSED(convokeRequestWait((convokeRequest_t)comm), "request");
    CHECK(strstr(text, "no longer exists"));
    OK(ncclCommAbort(NULL));
    OK(ncclCommCount(comm, &count));
}

SCENARIO(an_error_cancels_its_group_and_comes_again_at_the_end) {
    void *stream = use_device(0);
    int *data = upload(stream, INTS(1, 0));
    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    ncclComm_t comm, unmet;
    ncclUniqueId id;
    OK(ncclCommInitAll(&comm, 1, NULL));
    OK(ncclGetUniqueId(&id));
    OK(ncclGroupStart());
    OK(ncclCommInitRank(&unmet, 2, id, 0));
    OK(ncclAllGather(data, data + 1, 1, ncclInt, comm, stream));
    REFUSED(ncclBcast(data, 1, ncclInt, 7, comm, stream), "root is 7");
    REFUSED(ncclBcast(data, 1, ncclInt, 8, comm, stream), "root is 8");
    REFUSED(ncclGroupEnd(), "root is 7");
    FAILS(state_of(unmet), ncclInvalidUsage, "aborted");
    OK(ncclCommDestroy(unmet));

    OK(ncclGroupStart());
    OK(ncclAllGather(data, data + 1, 1, ncclInt, comm, stream));
    FAILS(ncclGroupSimulateEnd(&info), ncclInvalidUsage, "does not offer");
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "no open group");
    CHECK(holds(stream, data, INTS(1, 0)));
    check_works(comm, stream, 0, 1);
}

ON_EVERY_RANK(a_failed_communicator_gives_its_cause_and_lets_go_of_buffers) {
    int *data = upload(me->stream, INTS(0, 0, 0, 0, 0, 0, 0));
    void *registration, *address;
    ncclWindow_t window;
    OK(ncclCommRegister(me->comm, data, 28, &registration));
    OK(ncclCommWindowRegister(me->comm, data, 28, &window, NCCL_WIN_COLL_SYMMETRIC));
    OK(ncclWinGetUserPtr(me->comm, window, &address));
    CHECK(registration && address == data);
    meet();

    ncclAllReduce(data, data, me->rank == 1 ? 7 : 6, ncclInt, ncclSum, me->comm, me->stream);
    synchronize(me->stream);
    FAILS(state_of(me->comm), ncclInvalidUsage, "count 7");
    meet();
    CHECK(ncclGetVersion(NULL) == ncclInvalidArgument && strstr(ncclGetLastError(me->comm), "count 6"));
    OK(ncclCommDeregister(me->comm, registration));
    OK(ncclCommWindowDeregister(me->comm, window));
    CHECK(ncclWinGetUserPtr(me->comm, window, &address) == ncclInvalidArgument);
}

ON_EVERY_RANK(an_uneven_all_to_all_beside_another_collective_is_a_mismatch) {
    int *in = upload(me->stream, INTS(0, 0, 0)), *out = upload(me->stream, INTS(0, 0, 0));
    const size_t counts[] = {1, 1, 1}, offsets[] = {0, 1, 2};
    meet();
    if (me->rank == 1) {
        ncclAlltoAllv(in, counts, offsets, out, counts, offsets, ncclInt, me->comm, me->stream);
    } else {
        ncclAllReduce(in, out, 3, ncclInt, ncclSum, me->comm, me->stream);
    }
    synchronize(me->stream);
    FAILS(state_of(me->comm), ncclInvalidUsage, "called all_to_all_uneven");
}

SCENARIO(memory_is_freed_once) {
    void *buffer = &buffer;
    OK(ncclMemAlloc(&buffer, 0));
    CHECK(buffer == NULL);
    OK(ncclMemFree(NULL));
    FAILS(ncclMemAlloc(&buffer, SIZE_MAX), on_gpu() ? ncclUnhandledCudaError : ncclSystemError, "allocate");
    OK(ncclMemAlloc(&buffer, 5));
    OK(ncclMemFree(buffer));
    REFUSED(ncclMemFree(buffer), "has been freed");
}

SCENARIO(functions_that_are_not_offered_say_so) {
    const char *names[] = {"ncclCommQueryProperties", "ncclDevCommCreate", "ncclGetPeerDeviceLeInfo",
                           "ncclPutSignal",           "ncclParamBind",     "mscclLoadAlgo"};
    void *self = dlopen(NULL, RTLD_NOW);
    for (size_t index = 0; index < sizeof names / sizeof *names; index++) {
        ncclResult_t (*function)(ncclComm_t) = dlsym(self, names[index]);
        FAILS(function(NULL), ncclInvalidUsage, names[index]);
    }
    struct Team {
        int ranks, rank, stride;
    } (*team)(ncclComm_t) = dlsym(self, "ncclTeamWorld");
    CHECK(team(NULL).ranks == 0 && strstr(ncclGetLastError(NULL), "does not offer ncclTeamWorld"));
    int (*number)(ncclComm_t) = dlsym(self, "ncclTeamRankToWorld");
    CHECK(number(NULL) == -1 && strstr(ncclGetLastError(NULL), "does not offer ncclTeamRankToWorld"));
}

SCENARIO(encryption_can_be_turned_off_and_not_on) {
    struct Encryption {
        size_t size;
        unsigned magic, version;
        int mode;
        const char *key;
    } config = {sizeof config, NCCL_API_MAGIC, 23207, 0, NULL};
    ncclResult_t (*set)(const struct Encryption *) = dlsym(dlopen(NULL, RTLD_NOW), "ncclSetEncryption");
    OK(set(&config));
    config.mode = 1, config.key = "a key";
    FAILS(set(&config), ncclInvalidUsage, "no encryption");
    config.mode = 2;
    REFUSED(set(&config), "ncclEncryptionMode_t");
    REFUSED(set(NULL), "null");
}

SCENARIO(versions_and_codes_have_texts) {
    int version;
    OK(ncclGetVersion(&version));
    CHECK(version == NCCL_VERSION_CODE && version == NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH));
    CHECK(strchr(convokeGetVersion(), '.'));
    CHECK(strstr(ncclGetErrorString(ncclInvalidArgument), "invalid argument"));
    CHECK(strstr(ncclGetErrorString(ncclNumResults), "unknown") && strstr(ncclGetErrorString(-1), "unknown"));
}

SCENARIO(the_log_can_be_turned_on_later) {
    ncclComm_t comm;
    OK(ncclCommInitAll(&comm, 1, NULL));
    setenv("NCCL_DEBUG", "info", 1);
    ncclResetDebugInit();
    OK(ncclCommInitAll((ncclComm_t[2]){0}, 2, ALL_DEVICES));
}
