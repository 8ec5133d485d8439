/* All-to-all in place, which rccl-tests makes with its default flags. */

#include "client.h"

/* Enough for each wire, and for more than the FIFOs hold. */
static const size_t COUNTS[] = {1, 5000, 300000};
enum { ROOM = 3 * RANKS * 300000 };

typedef struct {
    size_t counts[RANKS], offsets[RANKS];
} Blocks;

static int element(int from, int to, size_t index, int turn) { return ((index * 4 + turn) * RANKS + from) * RANKS + to; }

/* Makes the call twice, and on a GPU then replays it twice, each time on new data. Blocks are even if `is_even`. */
static void check(const Rank *me, int *input, int *output, const Blocks *sent, const Blocks *got, bool is_even) {
    int *before = calloc(ROOM, sizeof(int)), *after = calloc(ROOM, sizeof(int));
    size_t length = 1;
    for (int peer = 0; peer < RANKS; peer++) {
        size_t ends[] = {sent->offsets[peer] + sent->counts[peer], got->offsets[peer] + got->counts[peer]};
        for (int side = 0; side < 2; side++) length = ends[side] > length ? ends[side] : length;
    }
    void *graph = NULL;
    for (int turn = 0; turn < (on_gpu() ? 4 : 2); turn++) {
        for (int peer = 0; peer < RANKS; peer++) {
            for (size_t at = 0; at < sent->counts[peer]; at++) before[sent->offsets[peer] + at] = element(me->rank, peer, at, turn);
        }
        memcpy(after, before, length * sizeof(int));
        for (int peer = 0; peer < RANKS; peer++) {
            for (size_t at = 0; at < got->counts[peer]; at++) after[got->offsets[peer] + at] = element(peer, me->rank, at, turn);
        }
        overwrite(me->stream, input, before, length);
        meet();
        if (turn == 2) begin_capture(me->stream);
        if (turn <= 2 && is_even) OK(ncclAllToAll(input, output, sent->counts[0], ncclInt, me->comm, me->stream));
        if (turn <= 2 && !is_even) {
            OK(ncclAllToAllv(input, sent->counts, sent->offsets, output, got->counts, got->offsets, ncclInt, me->comm, me->stream));
        }
        if (turn == 2) graph = end_capture(me->stream), meet();
        if (graph) replay(graph, me->stream);
        CHECK(holds(me->stream, output, after, length));
        OK(state_of(me->comm));
    }
    if (graph) destroy_graph(graph);
    free(before), free(after);
}

static int *new_buffer(void) {
    void *buffer;
    OK(ncclMemAlloc(&buffer, ROOM * sizeof(int)));
    return buffer;
}

ON_EVERY_RANK(all_to_all_works_in_place) {
    int *data = new_buffer(), *other = new_buffer();
    for (size_t size = 0; size < sizeof COUNTS / sizeof *COUNTS; size++) {
        size_t count = COUNTS[size];
        const Blocks blocks = {{count, count, count}, {0, count, 2 * count}};
        check(me, data, data, &blocks, &blocks, true);
        /* Ranks need not agree on being in place. */
        check(me, data, me->rank == 1 ? other : data, &blocks, &blocks, true);
    }
}

static size_t uneven(int from, int to, size_t count) { return (from + 2 * to) % 4 * count * 3 / 4 + (from < to); }

ON_EVERY_RANK(uneven_blocks_may_overlap_in_any_way) {
    int *data = new_buffer();
    for (size_t size = 0; size < sizeof COUNTS / sizeof *COUNTS; size++) {
        /* What is sent lies in rank order, and what is received in the reverse. */
        Blocks sent, got;
        for (size_t peer = 0, sent_end = 1, got_end = 0; peer < RANKS; peer++) {
            size_t giver = RANKS - 1 - peer;
            sent.offsets[peer] = sent_end, sent_end += sent.counts[peer] = uneven(me->rank, peer, COUNTS[size]);
            got.offsets[giver] = got_end, got_end += got.counts[giver] = uneven(giver, me->rank, COUNTS[size]);
        }
        check(me, data, data, &sent, &got, false);
    }
    const size_t ones[] = {1, 1, 1}, twice[] = {0, 1, 1};
    FAILS(ncclAlltoAllv(data, ones, twice, data, ones, twice, ncclInt, me->comm, me->stream), ncclInvalidArgument, "overlaps");
}

/* The copy of the input is made when the call's turn comes, and not when the call is made. */
ON_EVERY_RANK(an_all_to_all_in_place_sees_the_calls_before_it_in_its_group) {
    const size_t ones[] = {1, 1, 1}, forwards[] = {0, 1, 2}, backwards[] = {2, 1, 0};
    int r = me->rank, *data = upload(me->stream, INTS(1 << r, 10 << r, 100 << r));
    int *mine = upload(me->stream, INTS(0, 0, 0));
    OK(ncclGroupStart());
    OK(ncclAllReduce(data, data, 3, ncclInt, ncclSum, me->comm, me->stream));
    OK(ncclAlltoAll(data, data, 1, ncclInt, me->comm, me->stream));
    OK(ncclAlltoAllv(data, ones, forwards, data, ones, backwards, ncclInt, me->comm, me->stream));
    OK(ncclAlltoAll(data, mine, 1, ncclInt, me->comm, me->stream));
    OK(ncclGroupEnd());
    int sum = (int[]){700, 70, 7}[r];
    CHECK(holds(me->stream, data, INTS(700, 70, 7)) && holds(me->stream, mine, INTS(sum, sum, sum)));
}
