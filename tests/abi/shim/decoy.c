/* Plays the real NCCL or RCCL, and tells when it is loaded. */

#include <stdio.h>

__attribute__((constructor)) static void announce(void) { puts("the decoy is loaded"); }

int ncclGetVersion(int *version) {
    *version = 1;
    return 0;
}
