/* Streams and buffers on the device that CONVOKE_DEVICE names. The two vendors' functions differ only in name. */

#include <dlfcn.h>

#include "client.h"

#define CALL(hip, cuda, parameters, ...) CHECK(((int(*) parameters)function(hip, cuda))(__VA_ARGS__) == 0)

static bool on_cuda(void) { return strcmp(getenv("CONVOKE_DEVICE"), "cuda") == 0; }

static void *function(const char *hip, const char *cuda) {
    return dlsym(dlopen(on_cuda() ? "libcuda.so.1" : "libamdhip64.so.6", RTLD_NOW), on_cuda() ? cuda : hip);
}

bool on_gpu(void) { return strcmp(getenv("CONVOKE_DEVICE"), "host") != 0; }

int device_of(int rank) {
    int count;
    if (!on_gpu()) return -1;
    CALL("hipInit", "cuInit", (unsigned), 0);
    CALL("hipGetDeviceCount", "cuDeviceGetCount", (int *), &count);
    return rank % count;
}

void *use_device(int rank) {
    void *context, *stream;
    int number = device_of(rank);
    if (!on_gpu()) return NULL;
    if (on_cuda()) {
        CALL(NULL, "cuDevicePrimaryCtxRetain", (void **, int), &context, number);
        CALL(NULL, "cuCtxSetCurrent", (void *), context);
    } else {
        CALL("hipSetDevice", NULL, (int), number);
    }
    CALL("hipStreamCreateWithPriority", "cuStreamCreateWithPriority", (void **, unsigned, int), &stream, 1, 0);
    return stream;
}

void synchronize(void *stream) {
    if (stream) CALL("hipStreamSynchronize", "cuStreamSynchronize", (void *), stream);
}

void begin_capture(void *stream) {
    const int thread_local_mode = 1;
    CALL("hipStreamBeginCapture", "cuStreamBeginCapture_v2", (void *, int), stream, thread_local_mode);
}

void *end_capture(void *stream) {
    void *graph, *runnable;
    CALL("hipStreamEndCapture", "cuStreamEndCapture", (void *, void **), stream, &graph);
    CALL("hipGraphInstantiateWithFlags", "cuGraphInstantiateWithFlags", (void **, void *, uint64_t), &runnable, graph, 0);
    CALL("hipGraphDestroy", "cuGraphDestroy", (void *), graph);
    return runnable;
}

void replay(void *graph, void *stream) { CALL("hipGraphLaunch", "cuGraphLaunch", (void *, void *), graph, stream); }

void destroy_graph(void *graph) { CALL("hipGraphExecDestroy", "cuGraphExecDestroy", (void *), graph); }

int *upload(void *stream, const int *values, size_t count) {
    void *buffer;
    OK(ncclMemAlloc(&buffer, count * sizeof(int)));
    overwrite(stream, buffer, values, count);
    return buffer;
}

static void copy(const char *hip, const char *cuda, void *target, const void *source, size_t count, void *stream) {
    if (!stream) {
        memcpy(target, source, count * sizeof(int));
        return;
    }
    /* CUDA would wait by itself, but with a lock that keeps other ranks of this GPU from allocating. */
    synchronize(stream);
    CALL(hip, cuda, (void *, const void *, size_t, void *), target, source, count * sizeof(int), stream);
    synchronize(stream);
}

void overwrite(void *stream, int *buffer, const int *values, size_t count) {
    copy("hipMemcpyHtoDAsync", "cuMemcpyHtoDAsync_v2", buffer, values, count, stream);
}

bool holds(void *stream, const int *buffer, const int *values, size_t count) {
    int *found = malloc(count * sizeof(int));
    copy("hipMemcpyDtoHAsync", "cuMemcpyDtoHAsync_v2", found, buffer, count, stream);
    bool are_equal = memcmp(found, values, count * sizeof(int)) == 0;
    free(found);
    return are_equal;
}
