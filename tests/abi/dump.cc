// PyTorch's flight recorder on ROCm makes this call for each communicator, aborted or not, and throws on an error.
#include <rccl/rccl.h>

#ifndef NCCL_COMM_DUMP
#error "PyTorch looks for this macro"
#endif

int main() {
  ncclComm_t comm;
  std::unordered_map<std::string, std::string> map{{"kept", "as it was"}};
  bool works = ncclCommInitAll(&comm, 1, nullptr) == ncclSuccess && ncclCommDump(comm, map) == ncclSuccess &&
               ncclCommAbort(comm) == ncclSuccess && ncclCommDump(comm, map) == ncclSuccess;
  return works && map.at("kept") == "as it was" ? 0 : 1;
}
