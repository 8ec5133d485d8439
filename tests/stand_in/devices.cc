// What the devices say about themselves, and peer access between them.
#include <cstdio>
#include <cstring>

#include "memory.h"
#include "settings.h"

namespace stand_in {
namespace {

enum Attribute : int {
  MaxThreadsPerBlock = 56,
  MultiprocessorCount = 63,
  HdpMemFlushCntl = 10005,
  IsLargeBar = 10011,
};

enum LinkType : uint32_t { Pcie = 2, Xgmi = 4 };

// hipDeviceProp_t as the unversioned hipGetDeviceProperties fills it.
struct Properties {
  char name[256];
  char before[140];
  char architecture[256];
  char between[112];
  int is_large_bar;
  char after[24];
};

constexpr char kName[] = "Stand-in GPU";

thread_local int device_of_thread;
// From a device to a card.
bool is_enabled[kMaxCards][kMaxCards];
uint32_t flush_registers[kMaxCards];

bool claims_access(int device, int peer) {
  return settings().links[card_of(device)][card_of(peer)] != Link::Absent && device != peer;
}

}  // namespace

int current_device() { return device_of_thread; }

int card_of(int device) {
  require(device >= 0 && size_t(device) < settings().visible.size(), hipErrorInvalidDevice);
  return settings().visible[device];
}

bool has_enabled_access(int device, int card) { return is_enabled[device][card]; }

HIP_API hipError_t hipGetDeviceCount(int* count) {
  // It is zero when the call fails for want of a device.
  if (count) *count = 0;
  return serve(__func__, Kind::Plain, [&] {
    require(count);
    *count = settings().visible.size();
  });
}

HIP_API hipError_t hipGetDevice(int* device) {
  return serve(__func__, Kind::Plain, [&] {
    require(device);
    *device = device_of_thread;
  });
}

HIP_API hipError_t hipSetDevice(int device) {
  return serve(__func__, Kind::Plain, [&] {
    card_of(device);
    device_of_thread = device;
  });
}

HIP_API hipError_t hipGetDeviceProperties(Properties* properties, int device) {
  return serve(__func__, Kind::Plain, [&] {
    require(properties);
    const char* architecture = settings().cards[card_of(device)].architecture.c_str();
    const char* features = strncmp(architecture, "gfx9", 4) ? "" : ":sramecc+:xnack-";
    *properties = {};
    strcpy(properties->name, kName);
    properties->is_large_bar = settings().cards[card_of(device)].has_large_bar;
    snprintf(properties->architecture, sizeof properties->architecture, "%s%s", architecture, features);
  });
}

HIP_API hipError_t hipDeviceGetAttribute(int* value, Attribute attribute, int device) {
  return serve(__func__, Kind::Plain, [&] {
    require(value);
    int card = card_of(device);
    switch (attribute) {
      case MaxThreadsPerBlock: *value = kMaxThreads; break;
      case MultiprocessorCount: *value = settings().multiprocessors; break;
      case IsLargeBar:
        require(settings().has_hip(6, 0));
        *value = settings().cards[card].has_large_bar;
        break;
      case HdpMemFlushCntl: {
        // HIP writes a whole pointer here.
        uint32_t* address = &flush_registers[card];
        map_register(address);
        memcpy(value, &address, sizeof address);
        break;
      }
      default: fatal("hipDeviceGetAttribute: attribute %d is not implemented", attribute);
    }
  });
}

HIP_API hipError_t hipDeviceGetName(char* name, int len, int device) {
  return serve(__func__, Kind::Plain, [&] {
    card_of(device);
    require(name && len > 0 && (len >= int(sizeof kName) || !settings().is_hip_5()));
    snprintf(name, len, "%s", kName);
  });
}

HIP_API hipError_t hipDeviceGetPCIBusId(char* id, int len, int device) {
  return serve(__func__, Kind::Plain, [&] {
    require(id && len > 0);
    require(snprintf(id, len, "0000:%02x:00.0", 0xe0 + card_of(device)) < len || settings().is_hip_5());
  });
}

HIP_API hipError_t hipDeviceGetUuid(char* uuid, int device) {
  return serve(__func__, Kind::Plain, [&] {
    require(uuid);
    char digits[17];
    snprintf(digits, sizeof digits, "57a4d1%010x", card_of(device));
    memcpy(uuid, digits, 16);
  });
}

HIP_API hipError_t hipDeviceCanAccessPeer(int* can, int device, int peer) {
  return serve(__func__, Kind::Plain, [&] {
    require(can);
    *can = claims_access(device, peer);
  });
}

HIP_API hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) {
  return serve(__func__, Kind::Fallible, [&] {
    require(flags == 0);
    require(claims_access(device_of_thread, peer), hipErrorInvalidDevice);
    bool& enabled = is_enabled[device_of_thread][card_of(peer)];
    require(!enabled, hipErrorPeerAccessAlreadyEnabled);
    enabled = true;
  });
}

HIP_API hipError_t hipExtGetLinkTypeAndHopCount(int from, int to, LinkType* type, uint32_t* hops) {
  return serve(__func__, Kind::Plain, [&] {
    require(type && hops && card_of(from) != card_of(to));
    *type = settings().is_xgmi ? Xgmi : Pcie;
    *hops = settings().is_xgmi ? 1 : 2;
  });
}

}  // namespace stand_in
