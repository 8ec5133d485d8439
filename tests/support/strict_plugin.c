// A network plugin over TCP that ends the process at anything which NCCL's header or guide forbids. It uses every
// freedom that they leave it: calls that must be repeated, and GPU data that shows only after a flush.
//
// VERSION is that of its table. STRICT_PLUGIN holds any of these words:
//   gpu       data must be on the GPU; host memory is taken only for labels
//   dma-buf   it asks for GPU memory as a dma-buf
//   blind     what it receives on the GPU is lost, and it takes host memory too
//   absent    `init` fails           refuses   `connect` fails          fails   a later `test` fails
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define REQUIRE(claim) \
  if (!(claim)) fprintf(stderr, "the strict plugin's %s requires %s\n", __func__, #claim), abort()
#define NOTHING(...)
#define ALL(...) __VA_ARGS__
#if VERSION >= 7
#define FROM_7 ALL
#else
#define FROM_7 NOTHING
#endif
#if VERSION >= 10
#define FROM_10 ALL
#else
#define FROM_10 NOTHING
#endif
#if VERSION >= 11
#define FROM_11 ALL
#else
#define FROM_11 NOTHING
#endif
#if VERSION == 10
#define ONLY_10 ALL
#else
#define ONLY_10 NOTHING
#endif
typedef __typeof__(__builtin_choose_expr(VERSION >= 8, (size_t)0, 0)) RegionSize;
typedef __typeof__(__builtin_choose_expr(VERSION >= 9, (size_t)0, 0)) MessageSize;

enum { kHost = 1, kGpu = 2, kDmaBuf = 4, kSystemError = 2, kCards = 2, kLabelBytes = 64 };
enum { kRequests = VERSION == 6 ? 8 : 32 };
enum Kind { kListener = 0x5100, kSender, kReceiver, kRegion, kContext };
typedef void (*Logger)(int level, unsigned long flags, const char* file, int line, const char* format, ...);

typedef struct { int kind, objects; } Context;
typedef struct { struct sockaddr_in6 address; int socket; void* self; } Handle;

typedef struct Request {
  struct Connection* connection;
  enum { kFree, kMoving, kFlushing } state;
  char *data, *staged;  // `staged` stands in for data on the GPU
  uint32_t room, len, moved;  // `moved` counts the length's four bytes too
  uint64_t number;
} Request;

typedef struct Connection {
  int kind, socket, regions, tries, has_accepted;
  atomic_int callers;
  Context* context;
  uint64_t posted, moved;
  Request requests[kRequests];
  struct { char *data, *staged; size_t len; } unflushed[kRequests];
} Connection;

typedef struct { int kind, type; Connection* connection; char* start; size_t len; } Region;

static Logger logger;
static Context process = {kContext};
static int has_ended;
static atomic_long tests;
atomic_long strict_gpu_bytes, strict_dma_bufs, strict_connections;

static int is(const char* word) { return getenv("STRICT_PLUGIN") && strstr(getenv("STRICT_PLUGIN"), word); }
__attribute__((destructor)) static void end(void) { has_ended = 1; }

static int fail(const char* what) {
  logger(2, ~0ul, __FILE__, __LINE__, "the strict plugin cannot %s (%d)", what, errno);
  return kSystemError;
}

static void* driver(const char* cuda, const char* hip) {
  void* library = dlopen("libamdhip64.so.6", RTLD_LAZY | RTLD_NOLOAD);
  return library ? dlsym(library, hip) : dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), cuda);
}

// As a card would, past the program's streams. The stand-in's memory is the process's.
static void copy_for_gpu(void* to, const void* from, size_t len) {
  static __thread void* stream;
  strict_gpu_bytes += len;
  if (!driver("cuInit", "cuInit")) return (void)memcpy(to, from, len);
  int (*call)();
  void *context, *before;
  int mode = 2;
#define CUDA(name, ...) REQUIRE(!(call = driver(#name, ""))(__VA_ARGS__))
  CUDA(cuCtxGetCurrent, &before);
  if (!before) {
    CUDA(cuDevicePrimaryCtxRetain, &context, 0);
    CUDA(cuCtxSetCurrent, context);
  }
  CUDA(cuThreadExchangeStreamCaptureMode, &mode);
  if (!stream) CUDA(cuStreamCreateWithPriority, &stream, 1, -1);
  CUDA(cuMemcpyAsync, to, from, len, stream);
  CUDA(cuStreamSynchronize, stream);
  CUDA(cuThreadExchangeStreamCaptureMode, &mode);
}

static Connection* enter(void* object, int kind) {
  Connection* connection = object;
  REQUIRE(!has_ended && connection && (kind ? connection->kind == kind : connection->kind == kSender || connection->kind == kReceiver));
  REQUIRE(connection->callers++ == 0);
  return connection;
}

static int leave(Connection* connection, int result) {
  connection->callers--;
  return result;
}

static Connection* make(int kind, int socket, Context* context) {
  Connection* connection = calloc(1, sizeof *connection);
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
  connection->kind = kind, connection->socket = socket, connection->context = context;
  __atomic_add_fetch(&context->objects, 1, __ATOMIC_RELAXED), strict_connections++;
  return connection;
}

static int init(FROM_11(void** context, uint64_t id, int* config,) Logger log FROM_10(, void* profiler)) {
  REQUIRE(log && (VERSION >= 11 || !logger));
  logger = log;
  FROM_11(REQUIRE(*config == -1); *context = memcpy(malloc(sizeof process), &(Context){kContext}, sizeof process);)
  return is("absent") ? fail("find its hardware") : 0;
}

static int finalize(Context* context) {
  REQUIRE(context->kind == kContext && context->objects == 0);
  return context->kind = 0;
}

static int devices(int* count) { return *count = kCards, 0; }

static int properties(int card, void* out) {
  struct {
    char *name, *pci_path;
    uint64_t guid;
    int pointers, added[VERSION >= 9 ? 2 : VERSION == 8], speed, port;
    float latency;
    int connections, receives FROM_7(, device_type, device_version);
  } found = {"strict0", NULL, card, kHost | (is("gpu") || is("blind") ? kGpu : 0) | (is("dma-buf") ? kDmaBuf : 0),
             .speed = 10000, 1, 5.0, 65536, 1};
  REQUIRE(logger && card >= 0 && card < kCards);
  memset(found.added, 1, sizeof found.added);
  return memcpy(out, &found, sizeof found), 0;
}

static int listen_at(FROM_11(Context* context,) int card, Handle* handle, void** made) {
  Context* owner = (&process FROM_11(== NULL ? NULL : context));
  REQUIRE(owner->kind == kContext && card >= 0 && card < kCards);
  struct ifaddrs* all;
  const char* name = getenv("NCCL_SOCKET_IFNAME") ?: "eth0";
  REQUIRE(!getifaddrs(&all));
  *handle = (Handle){};
  for (struct ifaddrs* it = all; it && handle->address.sin6_family != AF_INET; it = it->ifa_next) {
    struct sockaddr_in6* address = (void*)it->ifa_addr;
    if (!address || strcmp(it->ifa_name, name)) continue;
    if (address->sin6_family == AF_INET) memcpy(&handle->address, address, sizeof(struct sockaddr_in));
    if (address->sin6_family == AF_INET6 && !IN6_IS_ADDR_LINKLOCAL(&address->sin6_addr)) handle->address = *address;
  }
  freeifaddrs(all);
  socklen_t len = sizeof handle->address;
  int file = socket(handle->address.sin6_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (bind(file, (void*)&handle->address, len) || listen(file, 1) || getsockname(file, (void*)&handle->address, &len)) return fail("listen");
  return *made = make(kListener, file, owner), 0;
}

static int connect_to(FROM_11(Context* context,) int card, ONLY_10(int* config,) Handle* handle, void** made FROM_7(, void** offload)) {
  Context* owner = (&process FROM_11(== NULL ? NULL : context));
  REQUIRE(owner->kind == kContext && card >= 0 && card < kCards FROM_7(&& offload && !*offload) ONLY_10(&& *config == -1));
  int is_first = !handle->self;
  if (is_first) handle->self = handle, handle->socket = socket(handle->address.sin6_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  REQUIRE(handle->self == handle);
  int error = is("refuses") ? errno = EACCES : connect(handle->socket, (void*)&handle->address, sizeof handle->address) ? errno : 0;
  if (error && error != EISCONN) return *made = NULL, error == EINPROGRESS || error == EALREADY ? 0 : fail("connect");
  return *made = is_first ? NULL : make(kSender, handle->socket, owner), 0;
}

static int accept_from(void* object, void** made FROM_7(, void** offload)) {
  Connection* listener = enter(object, kListener);
  REQUIRE(!listener->has_accepted FROM_7(&& offload && !*offload));
  int file = listener->tries++ ? accept4(listener->socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC) : -1;
  *made = (listener->has_accepted = file >= 0) ? make(kReceiver, file, listener->context) : NULL;
  return leave(listener, 0);
}

static int register_memory(void* object, void* start, RegionSize len, int type, void** made) {
  Connection* connection = enter(object, 0);
  REQUIRE(len > 0 && (type == kHost || (type == kGpu && (is("gpu") || is("blind")))));
  void* base;
  size_t size;
  int (*range)(void**, size_t*, void*) = type == kGpu ? driver("cuMemGetAddressRange_v2", "hipMemGetAddressRange") : NULL;
  REQUIRE(type == kHost || (!range(&base, &size, start) && (char*)start + len <= (char*)base + size));
  *made = memcpy(malloc(sizeof(Region)), &(Region){kRegion, type, connection, start, len}, sizeof(Region));
  connection->regions++;
  return leave(connection, 0);
}

static int register_dma_buf(void* object, void* start, size_t len, int type, uint64_t offset, int file, void** made) {
  void* base;
  size_t size;
  int (*range)(void**, size_t*, void*) = driver("cuMemGetAddressRange_v2", "hipMemGetAddressRange");
  REQUIRE(is("dma-buf") && type == kGpu && !range(&base, &size, start) && (char*)base + offset == start);
  REQUIRE(lseek(file, 0, SEEK_END) >= (off_t)(offset + len));
  strict_dma_bufs++;
  return register_memory(object, start, len, type, made);
}

static int deregister(void* object, Region* region) {
  Connection* connection = enter(object, 0);
  REQUIRE(region->kind == kRegion && region->connection == connection);
  region->kind = 0, connection->regions--;
  return leave(connection, 0);
}

static Request* vacancy(Connection* connection) {
  Request* request = connection->requests;
  while (request < connection->requests + kRequests && request->state != kFree) request++;
  REQUIRE(request < connection->requests + kRequests);
  return request;
}

static int post(Connection* connection, char* data, size_t len, Region* region, void** made) {
  REQUIRE(!*made && region->kind == kRegion && region->connection == connection);
  REQUIRE(data >= region->start && data + len <= region->start + region->len);
  REQUIRE(region->type == kGpu || len <= kLabelBytes || !is("gpu"));
  if (++connection->tries % 5 == 0) return leave(connection, 0);
  Request* request = *made = vacancy(connection);
  *request = (Request){connection, kMoving, data, region->type == kGpu ? malloc(len + 1) : NULL, len, len, 0, connection->posted++};
  if (request->staged && connection->kind == kSender && len) copy_for_gpu(request->staged, data, len);
  return leave(connection, 0);
}

static int send_to(void* object, void* data, MessageSize len, int tag, Region* region, FROM_10(void* event,) void** made) {
  REQUIRE(!tag FROM_10(&& !event));
  return post(enter(object, kSender), data, len, region, made);
}

static int receive(void* object, int count, void** data, MessageSize* lens, int* tags, Region** regions, FROM_10(void** events,) void** made) {
  REQUIRE(count == 1 && !*tags FROM_10(&& !*events));
  return post(enter(object, kReceiver), *data, *lens, *regions, made);
}

static int flush(void* object, int count, void** data, int* lens, Region** regions, void** made) {
  Connection* connection = enter(object, kReceiver);
  int at = 0;
  while (at < kRequests && connection->unflushed[at].data != *data) at++;
  REQUIRE(count == 1 && at < kRequests && (*regions)->type == kGpu && *lens == (int)connection->unflushed[at].len);
  Request* request = *made = vacancy(connection);
  *request = (Request){connection, kFlushing, *data, connection->unflushed[at].staged, *lens, *lens};
  connection->unflushed[at].data = NULL;
  return leave(connection, 0);
}

// Moves the oldest request of its connection on. Returns 1 once that is through, and -1 for an error.
static int move(Request* request) {
  Connection* connection = request->connection;
  while (request->moved < 4 || request->moved < 4 + request->len) {
    char* at = request->moved < 4 ? (char*)&request->len + request->moved : (request->staged ?: request->data) + request->moved - 4;
    size_t left = (request->moved < 4 ? 4 : 4 + request->len) - request->moved;
    REQUIRE(request->moved < 4 || request->len <= request->room);
    ssize_t moved = connection->kind == kSender ? send(connection->socket, at, left, MSG_NOSIGNAL) : recv(connection->socket, at, left, 0);
    if (moved <= 0) return moved < 0 && errno == EAGAIN ? 0 : -1;
    request->moved += moved;
  }
  return connection->moved++, 1;
}

static int test(Request* request, int* is_done, int* len) {
  Connection* connection = enter(request->connection, 0);
  REQUIRE(request->state != kFree);
  int outcome = request->state == kFlushing ? request->moved++ > 0 : request->number == connection->moved ? move(request) : 0;
  if (outcome > 0 && is("fails") && ++tests == 200) outcome = -1, errno = EIO;
  if (!(*is_done = outcome > 0)) return leave(connection, outcome ? fail("move data") : 0);

  if (request->state == kFlushing && !is("blind")) copy_for_gpu(request->data, request->staged, request->len);
  if (request->state == kMoving && request->staged && request->len && connection->kind == kReceiver) {
    int at = 0;
    while (at < kRequests && connection->unflushed[at].data) at++;
    REQUIRE(at < kRequests);
    connection->unflushed[at] = (__typeof__(*connection->unflushed)){request->data, request->staged, request->len};
  } else {
    free(request->staged);
  }
  *len = request->len, request->state = kFree;
  return leave(connection, 0);
}

static int close_any(void* object, int kind) {
  Connection* connection = enter(object, kind);
  REQUIRE(connection->regions == 0);
  // A real one may free GPU memory here, and so wait for kernels that wait for the progress proxy.
  char thread[16];
  REQUIRE(!prctl(PR_GET_NAME, thread));
  if (kind != kListener && !strcmp(thread, "convoke-progres")) puts("the strict plugin is closed on the progress proxy");
  for (int at = 0; at < kRequests; at++)
    if (connection->requests[at].state != kFree) at = kRequests, puts("the strict plugin is closed as in an abort");
  __atomic_sub_fetch(&connection->context->objects, 1, __ATOMIC_RELAXED), strict_connections--;
  // It is kept, so that a later use is caught.
  connection->kind = 0;
  return close(connection->socket);
}

static int close_sender(void* object) { return close_any(object, kSender); }
static int close_receiver(void* object) { return close_any(object, kReceiver); }
static int close_listener(void* object) { return close_any(object, kListener); }

#define JOIN(a, b) a##b
#define TABLE(version) JOIN(ncclNetPlugin_v, version)
const void* TABLE(VERSION)[] = {
    "Strict", init, devices, properties, listen_at, connect_to, accept_from, register_memory, register_dma_buf, deregister,
    send_to, receive, flush, test, close_sender, close_receiver, close_listener, FROM_11(NULL, NULL, NULL, finalize, NULL)};
