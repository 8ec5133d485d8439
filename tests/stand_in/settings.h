// A stand-in for the HIP runtime, with which tests run the real GPU back end and the real kernel
// source on CPUs. It is stricter than HIP: misuse gives an error, or ends the process with a line
// that starts with "stand-in:". Start reading at runtime.h.
//
// The environment, read at the first call, describes the machine and its faults. A "card" is
// numbered as the machine has it; a "device" is a card as numbered among the visible ones.
//
//   STAND_IN_DEVICES=2           The number of cards, from 0 to 16.
//   STAND_IN_ARCHS=gfx1030       Their architectures: a comma list, repeated to cover them all.
//   ROCR_VISIBLE_DEVICES         Select and order the cards, by number. HIP_VISIBLE_DEVICES (or
//   HIP_VISIBLE_DEVICES          else CUDA_VISIBLE_DEVICES) selects from what ROCR's leaves.
//   STAND_IN_PEER_ACCESS=full    Which card can reach which:
//                                  full, none
//                                  one-way        only those with higher numbers
//                                  partial        only within the pairs 0-1, 2-3, ...
//                                  false          claims full, but a kernel's writes are lost
//                                  stale          full, but only later kernels see a peer's writes
//                                  slow           full, at a tenth of the speed
//                                  false:0>1,2>0  one of those three, on these links alone
//                                  stalled        claims full, but a kernel's access never ends
//   STAND_IN_LINK=pcie           Or xgmi.
//   STAND_IN_LARGE_BAR=1         A comma list of 0 and 1, repeated. Access to a card with a small
//                                BAR is claimed all the same, and faults over PCIe.
//   STAND_IN_HIP_VERSION=6       From 5.2 to 7.9. Alone, 5, 6 and 7 mean 5.2, 6.3 and 7.0.
//                                  before 5.3     a kernel runs at once during a capture; no user objects
//                                  before 5.6     no uncached memory; code objects up to version 4
//                                  before 6.0     no attribute IsLargeBar; IPC takes the flag 0, not 1
//                                  before 6.2     an executable graph holds no user objects
//                                  before 7.0     no uncached host memory; a call that succeeds
//                                                 clears the last error; a stream that does not
//                                                 exist is an error, where later it is fatal
//                                  before 7.1     no stream ids; a destroy waits for the stream's work,
//                                                 and its handle never comes again
//                                  before 7.2     the links into gfx1200 and gfx1201 are stale
//                                tests/amd/answers.rs compares 5.2 and 6.3 with the real ones.
//   STAND_IN_PEER_SPEED=         What the probe's clock shows of a link: a flag's trip in ns, and MB/s.
//   STAND_IN_HOST_SPEED=         Unset, they are the library's nominal figures.
//   STAND_IN_OWN_SPEED=
//   STAND_IN_INTERRUPT=N         A probe that is an Nth kernel of its device loses 2 ms.
//   STAND_IN_TRAFFIC=1           Counts the bytes that kernels move to and from peers and the host.
//   STAND_IN_MULTIPROCESSORS=8   Those of each card.
//   STAND_IN_MEMORY=4294967296   The bytes that a process may allocate on each card.
//   GPU_MAX_HW_QUEUES=4          Hardware queues per device, priority and process. Further streams
//                                share them, and a queue runs one thing at a time.
//
//   STAND_IN_HANG=CALLS          These calls never return.
//   STAND_IN_SLOW=CALLS          These calls first sleep for STAND_IN_SLOW_MS=200.
//   STAND_IN_FAIL=CALLS          These calls fail with hipErrorOutOfMemory.
//
// CALLS is a function (hipFree: every call of it), a function and a number (hipMalloc:3: its third
// call), or a number N (the Nth fallible call: one that acquires something or queues work). When it
// first strikes, stderr gets "stand-in: hanging in hipFree", "slow in" or "failing in"; a sweep over
// N is done when that line no longer comes.
//
//   STAND_IN_DAMAGE=BYTES        A copy of exactly this size to the host arrives with one bit flipped.
//   STAND_IN_TRACE=1             Print "stand-in: call of hipInit" and so on, for every call.
//   STAND_IN_REPORT=1            At teardown, print "stand-in: live allocations=0 pinned=0 imports=0
//                                streams=0 events=0 graphs=0 modules=0" to stderr.
//
// `long stand_in_live(const char* kind)` gives one of those counts at any time, and "bytes" the
// device memory in use.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace stand_in {

constexpr int kMaxCards = 16;
constexpr int kMaxThreads = 64;

struct Card {
  std::string architecture;
  bool has_large_bar;
};

enum class Link { Absent, Sound, LosesWrites, Stale, Slow, Stalls };

struct Speed {
  long latency_ns, megabytes_per_second;
};

// The calls that a fault strikes.
struct Calls {
  std::string function;  // Empty: any fallible one.
  long number = 0;       // Zero: all of them, or none if there is no function either.
};

struct Settings {
  bool has_hip(int major, int minor) const {
    return hip_version > major || (hip_version == major && hip_minor >= minor);
  }
  bool is_hip_5() const { return hip_version == 5; }

  std::vector<Card> cards;
  std::vector<int> visible;          // The card of each device.
  Link links[kMaxCards][kMaxCards];  // From one card to another.
  bool is_xgmi;
  int hip_version, hip_minor;
  Speed own_speed, peer_speed, host_speed;
  long interrupt;
  bool counts_traffic;
  int multiprocessors;
  size_t memory;
  size_t hardware_queues;
  Calls hang, slow, fail;
  long slow_ms;
  size_t damaged_size;
  bool trace, report;
};

const Settings& settings();

}  // namespace stand_in
