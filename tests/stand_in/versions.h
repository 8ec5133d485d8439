// Entry points that older releases of HIP lack.
#pragma once

#include "runtime.h"
#include "settings.h"

// Exports `function` as `name`, from that release on. Under an older one `dlsym` gives null for it.
#define HIP_API_SINCE(major, minor, name, function)                                                   \
  extern "C" decltype(&function) resolve_##name() {                                                   \
    return settings().has_hip(major, minor) ? function : nullptr;                                     \
  }                                                                                                   \
  HIP_API __attribute__((ifunc("resolve_" #name))) decltype(function) name
