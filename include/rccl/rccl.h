/* convoke's C interface under RCCL's name, with the macros by which programs look for RCCL's additions. */

#ifndef CONVOKE_RCCL_H_
#define CONVOKE_RCCL_H_

#include "../nccl.h"

#define RCCL_ALLREDUCE_WITH_BIAS 1
#define RCCL_ALLTOALLV 1
#define RCCL_BFLOAT16 1
#define RCCL_FLOAT8 1
#define RCCL_GATHER_SCATTER 1

#endif
