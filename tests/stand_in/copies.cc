// Copies between host and device, and fills. They take their turn in a hardware queue as kernels do.
#include <cstring>

#include "memory.h"
#include "settings.h"
#include "streams.h"

namespace stand_in {
namespace {

void require_on_card(const void* start, size_t len) {
  const Region* region = region_at(start);
  require(region && region->is_on_card() && region->holds(start, len));
}

// Queues a copy of which `host` is one end. With memory that is not pinned, HIP waits for it.
void copy(void* target, const void* source, size_t len, const void* host, void* stream_handle) {
  auto stream = stream_of(stream_handle);
  if (len == 0) return;
  require(target && source);
  require_on_card(host == target ? source : target, len);
  const Region* pinned = region_at(host);
  require(!pinned || pinned->type == Region::Pinned, hipErrorInvalidMemcpyDirection);
  require(!pinned || pinned->holds(host, len));
  stream->enqueue([=] {
    memcpy(target, source, len);
    if (host == target && len == settings().damaged_size) static_cast<char*>(target)[len - 1] ^= 1;
  });
  if (!pinned && !stream->capture) Point(stream->last).await();
}

}  // namespace

HIP_API hipError_t hipMemcpyHtoDAsync(void* target, void* source, size_t len, void* stream) {
  return serve(__func__, Kind::Fallible, [&] { copy(target, source, len, source, stream); });
}

HIP_API hipError_t hipMemcpyDtoHAsync(void* target, void* source, size_t len, void* stream) {
  return serve(__func__, Kind::Fallible, [&] { copy(target, source, len, target, stream); });
}

HIP_API hipError_t hipMemsetD8Async(void* target, unsigned char byte, size_t len, void* stream_handle) {
  return serve(__func__, Kind::Fallible, [&] {
    auto stream = stream_of(stream_handle);
    if (len == 0) return;
    require_on_card(target, len);
    stream->enqueue([=] { memset(target, byte, len); });
  });
}

}  // namespace stand_in
