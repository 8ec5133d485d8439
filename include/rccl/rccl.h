/* convoke's C interface under RCCL's name, with the macros by which programs look for RCCL's additions. */

#ifndef CONVOKE_RCCL_H_
#define CONVOKE_RCCL_H_

#include "../nccl.h"

#define RCCL_ALLREDUCE_WITH_BIAS 1
#define RCCL_ALLTOALLV 1
#define RCCL_BFLOAT16 1
#define RCCL_FLOAT8 1
#define RCCL_GATHER_SCATTER 1
#define RCCL_SUSPEND_RESUME 1

#ifdef __cplusplus
#include <string>
#include <unordered_map>

/* Always succeeds. RCCL adds its internal state to `map`; convoke adds nothing. */
#define NCCL_COMM_DUMP
ncclResult_t ncclCommDump(ncclComm_t comm, std::unordered_map<std::string, std::string> &map);
#endif

#endif
