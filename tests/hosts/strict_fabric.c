// Stands in front of the real libfabric and makes the demands of hardware, which software providers do
// not: registered and enabled buffers in present pages, contexts with scratch room, FI_EAGAIN at any time,
// completions in any order, one thread at a time, and an endpoint that is busy while regions are bound to it.
// A breach aborts. It serves one endpoint, and prints how many bytes were sent when that is closed.
//
// REAL is the path of the real library. These variables add a trouble each:
//   STRICT_FABRIC_LOCKS   registration locks its pages
//   STRICT_FABRIC_SHORT   the largest message is far smaller than a slot
//   STRICT_FABRIC_SHUT    no domain opens, and the attempt leaves a wild pointer behind
//   STRICT_FABRIC_FAILS   once a megabyte has been sent, a send ends in an error completion
#define _GNU_SOURCE
#undef NDEBUG
#include <assert.h>
#include <dlfcn.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_tagged.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define REAL_FUNCTION(name) ((__typeof__(name) *)dlsym(dlopen(REAL, RTLD_NOW), #name))
// Points `table` at a copy in which `member` is `ours`, and leaves the old member in real_`member`.
#define INTERCEPT(table, member, ours) \
  do {                                 \
    static __typeof__(*(table)) copy;  \
    copy = *(table);                   \
    real_##member = copy.member;       \
    copy.member = ours;                \
    (table) = &copy;                   \
  } while (0)

enum { MEMORY_MODE = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_ENDPOINT, HELD = 64 };

struct region {
  struct fid_mr mr;
  const char *start, *end;
  enum { NEW, BOUND, ENABLED } state;
};

static __typeof__(((struct fi_ops_fabric *)0)->domain) real_domain;
static __typeof__(((struct fi_ops_domain *)0)->endpoint) real_endpoint;
static __typeof__(((struct fi_ops_domain *)0)->cq_open) real_cq_open;
static __typeof__(((struct fi_ops_mr *)0)->reg) real_reg;
static __typeof__(((struct fi_ops_cq *)0)->read) real_read;
static __typeof__(((struct fi_ops_cq *)0)->readerr) real_readerr;
static __typeof__(((struct fi_ops_tagged *)0)->send) real_send;
static __typeof__(((struct fi_ops_tagged *)0)->recv) real_recv;
static __typeof__(((struct fi_ops *)0)->close) real_close;

static atomic_int threads_inside;
static size_t bound_regions, bytes_sent, held_count;
static struct fi_cq_msg_entry held[HELD];
static void *failed_context;

static void enter(void) { assert(threads_inside++ == 0); }

static ssize_t leave(ssize_t result) {
  threads_inside--;
  return result;
}

static int close_region(struct fid *fid) {
  bound_regions -= ((struct region *)fid)->state != NEW;
  free(fid);
  return 0;
}

static int bind_region(struct fid *fid, struct fid *endpoint, uint64_t flags) {
  assert(endpoint->fclass == FI_CLASS_EP && flags == 0 && ((struct region *)fid)->state++ == NEW);
  bound_regions++;
  return 0;
}

static int control_region(struct fid *fid, int command, void *argument) {
  assert(command == FI_ENABLE && ((struct region *)fid)->state++ == BOUND);
  return 0;
}

static int register_region(struct fid *domain, const void *start, size_t len, uint64_t access, uint64_t offset,
                           uint64_t key, uint64_t flags, struct fid_mr **mr, void *context) {
  static struct fi_ops ops = {sizeof ops, close_region, bind_region, control_region};
  assert(access == (FI_SEND | FI_RECV) && offset == 0);
  for (size_t at = 0; at < len; at += getpagesize()) {
    unsigned char is_present;
    assert(mincore((char *)start + at, 1, &is_present) == 0 && is_present & 1);
  }
  if (getenv("STRICT_FABRIC_LOCKS") && mlock(start, len) != 0) return -errno;
  struct region *region = malloc(sizeof *region);
  *region = (struct region){{{FI_CLASS_MR, context, &ops}, region}, start, (const char *)start + len, NEW};
  *mr = &region->mr;
  return 0;
}

// Checks an operation's arguments, and says whether to take it just now.
static int admit(const char *buffer, size_t len, const struct region *region, void *context) {
  assert(region && region->state == ENABLED && region->start <= buffer && buffer + len <= region->end);
  memset(context, 0xa5, sizeof(struct fi_context2));
  return rand() % 4 != 0;
}

static ssize_t send_tagged(struct fid_ep *endpoint, const void *buffer, size_t len, void *descriptor, fi_addr_t to,
                           uint64_t tag, void *context) {
  enter();
  if (!admit(buffer, len, descriptor, context)) return leave(-FI_EAGAIN);
  if (bytes_sent > 1 << 20 && getenv("STRICT_FABRIC_FAILS")) {
    if (failed_context) return leave(-FI_EAGAIN);
    failed_context = context;
    return leave(0);
  }
  ssize_t result = real_send(endpoint, buffer, len, NULL, to, tag, context);
  if (result == 0) bytes_sent += len;
  return leave(result);
}

static ssize_t receive_tagged(struct fid_ep *endpoint, void *buffer, size_t len, void *descriptor, fi_addr_t from,
                              uint64_t tag, uint64_t ignore, void *context) {
  enter();
  if (!admit(buffer, len, descriptor, context)) return leave(-FI_EAGAIN);
  memset(buffer, 0xa5, len);
  return leave(real_recv(endpoint, buffer, len, NULL, from, tag, ignore, context));
}

static ssize_t read_shuffled(struct fid_cq *queue, void *entries, size_t count) {
  enter();
  if (failed_context) return leave(-FI_EAVAIL);
  ssize_t result = held_count < HELD ? real_read(queue, held + held_count, HELD - held_count) : 0;
  if (result < 0 && result != -FI_EAGAIN) return leave(result);
  if (result > 0) held_count += result;
  if (held_count == 0 || rand() % 2) return leave(-FI_EAGAIN);
  size_t chosen = rand() % held_count;
  *(struct fi_cq_msg_entry *)entries = held[chosen];
  held[chosen] = held[--held_count];
  return leave(1);
}

static ssize_t read_error(struct fid_cq *queue, struct fi_cq_err_entry *entry, uint64_t flags) {
  assert(entry->err_data_size == 0);
  if (!failed_context) return real_readerr(queue, entry, flags);
  *entry = (struct fi_cq_err_entry){.op_context = failed_context, .flags = FI_SEND | FI_TAGGED, .err = FI_EIO};
  failed_context = NULL;
  return 1;
}

static int close_endpoint(struct fid *endpoint) {
  if (bound_regions > 0) return -FI_EBUSY;
  fprintf(stderr, "the strict fabric sent %zu\n", bytes_sent);
  return real_close(endpoint);
}

static struct fi_info *without_demands(struct fi_info *info) {
  info = fi_dupinfo(info);
  info->mode &= ~FI_CONTEXT2;
  info->domain_attr->mr_mode &= ~MEMORY_MODE;
  return info;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **endpoint, void *context) {
  assert(info->tx_attr->op_flags & FI_TRANSMIT_COMPLETE);
  int result = real_endpoint(domain, without_demands(info), endpoint, context);
  if (result != 0) return result;
  INTERCEPT((*endpoint)->tagged, send, send_tagged);
  INTERCEPT((*endpoint)->tagged, recv, receive_tagged);
  INTERCEPT((*endpoint)->fid.ops, close, close_endpoint);
  return 0;
}

static int open_queue(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **queue, void *context) {
  assert(attr->format == FI_CQ_FORMAT_MSG && attr->wait_obj == FI_WAIT_NONE);
  int result = real_cq_open(domain, attr, queue, context);
  if (result != 0) return result;
  INTERCEPT((*queue)->ops, read, read_shuffled);
  INTERCEPT((*queue)->ops, readerr, read_error);
  return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context) {
  *domain = (struct fid_domain *)1;
  if (getenv("STRICT_FABRIC_SHUT")) return -FI_EMFILE;
  int result = real_domain(fabric, without_demands(info), domain, context);
  if (result != 0) return result;
  INTERCEPT((*domain)->ops, endpoint, open_endpoint);
  INTERCEPT((*domain)->ops, cq_open, open_queue);
  INTERCEPT((*domain)->mr, reg, register_region);
  return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
  int result = REAL_FUNCTION(fi_fabric)(attr, fabric, context);
  if (result == 0) INTERCEPT((*fabric)->ops, domain, open_domain);
  return result;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
               struct fi_info **list) {
  if (!(hints->mode & FI_CONTEXT2) || (hints->domain_attr->mr_mode & MEMORY_MODE) != MEMORY_MODE) return -FI_ENODATA;
  int result = REAL_FUNCTION(fi_getinfo)(version, node, service, flags, hints, list);
  for (struct fi_info *info = result == 0 ? *list : NULL; info; info = info->next) {
    info->mode |= FI_CONTEXT2;
    info->domain_attr->mr_mode |= MEMORY_MODE;
    if (getenv("STRICT_FABRIC_SHORT")) info->ep_attr->max_msg_size = 8192;
  }
  return result;
}

struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL_FUNCTION(fi_dupinfo)(info); }
void fi_freeinfo(struct fi_info *info) { REAL_FUNCTION(fi_freeinfo)(info); }
const char *fi_strerror(int code) { return REAL_FUNCTION(fi_strerror)(code); }
