// Prints facts about whichever nccl.h it is compiled with. The test writes the list, facts.inc.
#include <cxxabi.h>

#include <cstddef>
#include <iostream>
#include <string>
#include <typeinfo>

// NCCL tags some structs with their version, as in ncclConfig_v23100.
static std::string name_of(const std::type_info &type) {
  std::string name = abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr);
  for (size_t at; (at = name.find("_v2")) != name.npos;) name.replace(at, 7, "_t");
  return name;
}

template <class Versioned>
static void print_bytes(Versioned &initialised) {
  initialised.version = 0;
  for (size_t at = 0; at < sizeof initialised; at++) std::cout << int(((unsigned char *)&initialised)[at]) << ' ';
  std::cout << '\n';
}

#define VALUE(name) std::cout << #name " = " << (long long)(name) << '\n';
#define FIELD(type, name) \
  std::cout << #type "." #name " at " << offsetof(type, name) << ": " << name_of(typeid(type().name)) << '\n';
#define FUNCTION(name) std::cout << #name ": " << name_of(typeid(name)) << ", " << name_of(typeid(p##name)) << '\n';

int main() {
#include "facts.inc"
  VALUE(NCCL_VERSION(2, 8, 4))
  VALUE(NCCL_VERSION(2, 27, 7))
  // Static, so that their padding is zero.
  static ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  static ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  print_bytes(config);
  print_bytes(info);
}
