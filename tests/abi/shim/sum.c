/* A program that knows only NCCL, or with -DRCCL only RCCL. It is valid C and C++. */

#ifdef RCCL
#include <rccl/rccl.h>
#else
#include <nccl.h>
#endif
#include <stdio.h>

int main(void) {
    ncclComm_t comms[2];
    int values[2] = {20, 22};
    if (ncclCommInitAll(comms, 2, NULL) != ncclSuccess) return 1;
    ncclGroupStart();
    for (int rank = 0; rank < 2; rank++) {
        ncclAllReduce(&values[rank], &values[rank], 1, ncclInt, ncclSum, comms[rank], NULL);
    }
    if (ncclGroupEnd() != ncclSuccess) return 1;
    printf("the sum is %d\n", values[1]);
    return 0;
}
