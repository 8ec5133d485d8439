// Times a library with the NCCL C ABI on host memory beside the MPI that starts it, and checks that both deliver
// the same. compare.py builds and runs it.
//
//   mpirun -np 2 host_timing LIBRARY SIZE...
//
// A size is that of the largest buffer, in bytes. Each row has the call, the size, and microseconds per call for
// the library and for MPI: the median over several turns of the slowest rank's time.
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MUST(condition) ((condition) ? 0 : (fprintf(stderr, "failed: %s\n", #condition), MPI_Abort(MPI_COMM_WORLD, 1)))

enum { kFloat = 7, kSum = 0, kTurns = 7 };
typedef enum { kAllReduce, kAllGather, kReduceScatter, kCalls } Call;
static const char* const kNames[] = {"all_reduce", "all_gather", "reduce_scatter"};
typedef struct { char bytes[128]; } UniqueId;

static int (*nccl_all_reduce)(const void*, void*, size_t, int, int, void*, void*);
static int (*nccl_all_gather)(const void*, void*, size_t, int, void*, void*);
static int (*nccl_reduce_scatter)(const void*, void*, size_t, int, int, void*, void*);
static void* comm;
static int rank, ranks;

static void call_library(Call call, const float* input, float* output, size_t block) {
  if (call == kAllReduce) MUST(!nccl_all_reduce(input, output, block * ranks, kFloat, kSum, comm, NULL));
  if (call == kAllGather) MUST(!nccl_all_gather(input, output, block, kFloat, comm, NULL));
  if (call == kReduceScatter) MUST(!nccl_reduce_scatter(input, output, block, kFloat, kSum, comm, NULL));
}

static void call_mpi(Call call, const float* input, float* output, size_t block) {
  // Open MPI's reduce-scatter with counts is faster than that with equal blocks.
  int counts[ranks];
  for (int i = 0; i < ranks; i++) counts[i] = block;
  if (call == kAllReduce) MPI_Allreduce(input, output, block * ranks, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  if (call == kAllGather) MPI_Allgather(input, block, MPI_FLOAT, output, block, MPI_FLOAT, MPI_COMM_WORLD);
  if (call == kReduceScatter) MPI_Reduce_scatter(input, output, counts, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static int ascending(const void* a, const void* b) { return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b); }

static void compare(Call call, size_t bytes) {
  size_t block = bytes / sizeof(float) / ranks, count = block * ranks;
  float *input = malloc(bytes), *outputs[2] = {calloc(1, bytes), calloc(1, bytes)};
  MUST(input && outputs[0] && outputs[1]);
  int repeats = 2 + (16 << 20) / (bytes + (16 << 10));
  double times[2][kTurns];
  for (int turn = 0; turn < kTurns; turn++) {
    for (int side = 0; side < 2; side++) {
      // Whole numbers, so that sums are exact in any order.
      for (size_t i = 0; i < count; i++) input[i] = (i * 31 + rank * 7 + turn) % 4093;
      MPI_Barrier(MPI_COMM_WORLD);
      double start = MPI_Wtime();
      for (int i = 0; i < repeats; i++) (side ? call_mpi : call_library)(call, input, outputs[side], block);
      double took = (MPI_Wtime() - start) * 1e6 / repeats;
      MPI_Allreduce(&took, &times[side][turn], 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    }
    MUST(!memcmp(outputs[0], outputs[1], (call == kReduceScatter ? block : count) * sizeof(float)));
  }
  for (int side = 0; side < 2; side++) qsort(times[side], kTurns, sizeof(double), ascending);
  if (rank == 0) printf("%s %zu %.3f %.3f\n", kNames[call], bytes, times[0][kTurns / 2], times[1][kTurns / 2]);
  free(input), free(outputs[0]), free(outputs[1]);
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  MUST(argc > 2);
  void* library = dlopen(argv[1], RTLD_NOW);
  MUST(library);
  int (*get_id)(UniqueId*) = dlsym(library, "ncclGetUniqueId");
  int (*init)(void**, int, UniqueId, int) = dlsym(library, "ncclCommInitRank");
  int (*destroy)(void*) = dlsym(library, "ncclCommDestroy");
  nccl_all_reduce = dlsym(library, "ncclAllReduce");
  nccl_all_gather = dlsym(library, "ncclAllGather");
  nccl_reduce_scatter = dlsym(library, "ncclReduceScatter");

  UniqueId id;
  MUST(rank > 0 || !get_id(&id));
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  MUST(!init(&comm, ranks, id, rank));
  for (Call call = 0; call < kCalls; call++)
    for (int i = 2; i < argc; i++) compare(call, strtoull(argv[i], NULL, 10));
  MUST(!destroy(comm));
  MPI_Finalize();
}
