/* NCCL's 8-bit floats are the FNUZ encodings where all ranks are gfx942, as in RCCL, and OCP's elsewhere. */

#include <math.h>

#include "client.h"

/* Every pair of values, from the first two ranks. */
enum { COUNT = 1 << 16 };

typedef struct {
    int mantissa;
    bool fnuz;
    float values[256];
    int largest;
} Format;

/* The test gives the stand-in's first cards, this many, that architecture. */
static int gfx942_ranks(void) { return getenv("GFX942_RANKS") ? atoi(getenv("GFX942_RANKS")) : 0; }

static Format format_of(int mantissa, bool fnuz) {
    Format format = {mantissa, fnuz, {0}, fnuz ? 0x7f : mantissa == 3 ? 0x7e : 0x7b};
    int bias = (mantissa == 3 ? 7 : 15) + fnuz;
    for (int bits = 0; bits < 128; bits++) {
        int exponent = bits >> mantissa, digits = bits % (1 << mantissa) + (exponent ? 1 << mantissa : 0);
        float value = ldexpf(digits, (exponent ? exponent : 1) - bias - mantissa);
        if (bits > format.largest) value = bits == 0x7c ? INFINITY : NAN;
        format.values[bits] = value, format.values[128 + bits] = -value;
    }
    if (fnuz) format.values[0x80] = NAN;
    return format;
}

static unsigned char nearest(const Format *format, float value) {
    if (isnan(value)) return format->fnuz ? 0x80 : 0x7f;
    int bits = 0;
    for (int step = 64; step > 0; step /= 2) {
        if (bits + step <= format->largest && format->values[bits + step] <= fabsf(value)) bits += step;
    }
    float middle = (format->values[bits] + format->values[bits + 1]) / 2;
    bits += bits < format->largest && (fabsf(value) > middle || (fabsf(value) == middle && bits % 2));
    return bits | (signbit(value) && (bits || !format->fnuz) ? 0x80 : 0);
}

static unsigned char input(int rank, int index) { return rank == 0 ? index : rank == 1 ? index >> 8 : 0x39; }
static unsigned char scalar(int rank) { return 0x41 + rank; }

static unsigned char expected(const Format *format, ncclRedOp_t op, int ranks, int index) {
    float total = 0;
    for (int rank = 0; rank < ranks; rank++) {
        float next = format->values[input(rank, index)];
        if (op >= ncclNumOps) next = format->values[nearest(format, next * format->values[scalar(rank)])];
        if (rank == 0) total = next;
        else if (op == ncclProd) total *= next;
        else if (op == ncclMax) total = next > total || isnan(next) ? next : total;
        else total += next;
    }
    return nearest(format, op == ncclAvg ? total / ranks : total);
}

static void check_encoding(const Rank *me, ncclComm_t comm, ncclDataType_t type, int mantissa, bool fnuz) {
    Format format = format_of(mantissa, fnuz);
    int ranks, given[COUNT / 4], wanted[COUNT / 4], factor = scalar(me->rank);
    OK(ncclCommCount(comm, &ranks));
    for (int index = 0; index < COUNT; index++) ((unsigned char *)given)[index] = input(me->rank, index);
    int *in = upload(me->stream, given, COUNT / 4), *out = upload(me->stream, given, COUNT / 4);
    ncclRedOp_t ops[] = {ncclSum, ncclProd, ncclMax, ncclAvg, 0, 0};
    OK(ncclRedOpCreatePreMulSum(&ops[4], &factor, type, ncclScalarHostImmediate, comm));
    OK(ncclRedOpCreatePreMulSum(&ops[5], upload(me->stream, &factor, 1), type, ncclScalarDevice, comm));
    for (size_t op = 0; op < sizeof ops / sizeof *ops; op++) {
        for (int index = 0; index < COUNT; index++) ((unsigned char *)wanted)[index] = expected(&format, ops[op], ranks, index);
        OK(ncclAllReduce(in, out, COUNT, type, ops[op], comm, me->stream));
        CHECK(holds(me->stream, out, wanted, COUNT / 4));
    }
}

ON_EVERY_RANK(eight_bit_floats_have_the_encoding_of_their_ranks) {
    check_encoding(me, me->comm, ncclFloat8e4m3, 3, gfx942_ranks() == RANKS);
    check_encoding(me, me->comm, ncclFloat8e5m2, 2, gfx942_ranks() == RANKS);
    check_encoding(me, me->comm, convokeFloat8e4m3Ocp, 3, false);

    ncclComm_t split, shrunk;
    OK(ncclCommSplit(me->comm, me->rank < 2 ? 0 : NCCL_SPLIT_NOCOLOR, 0, &split, NULL));
    if (me->rank == 2) return;
    OK(ncclCommShrink(me->comm, (int[]){2}, 1, &shrunk, NULL, NCCL_SHRINK_DEFAULT));
    check_encoding(me, split, ncclFloat8e4m3, 3, gfx942_ranks() >= 2);
    check_encoding(me, shrunk, ncclFloat8e5m2, 2, gfx942_ranks() >= 2);
    check_encoding(me, shrunk, convokeFloat8e5m2Ocp, 2, false);
    OK(ncclCommDestroy(split));
    OK(ncclCommDestroy(shrunk));
}
