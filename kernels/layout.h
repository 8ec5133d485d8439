// What the host and the kernels both read. Each struct has a twin in Rust, named beside it.
// tests/layouts.rs compares their fields.
#pragma once
#include "platform.h"

// A port: what one peer writes for one lane. transports/src/fifo.rs
constexpr u32 kCreditAt = 0;      // how many of our messages the peer has consumed
constexpr u32 kWithdrawnAt = 64;  // nonzero once the peer's buffers are off limits
constexpr u32 kOfferAt = 96;      // the peer's latest offer to spread calls over the lanes
constexpr u32 kCellsAt = 128;     // the headers of messages; then the slots, and the flagged lines of two calls
constexpr u32 kCells = 8;
constexpr u32 kCellBytes = 128;

// src/call/mod.rs
constexpr u64 kSends = 1ull << 58;

// src/status/layout.rs
constexpr u32 kStop = 1, kAbandon = 2;
struct Record { u64 beat, ended, call[2], delay_ns, came_last; };
constexpr u64 kPeerBits = 0xffff;  // of `Status::awaited`
constexpr u32 kAbortCopies = 32;
struct Status {  // then a Record per rank
  u64 abort, faulted, mine[2], theirs[2], waited, reading, waited_ns, awaited, spare[6];
  u64 abort_copies[kAbortCopies][16];  // a cache line each: reads of one line of host memory wait for each other
};

// The rest: src/executor/gpu/layout.rs
constexpr u32 kMaxLanes = 64;
constexpr u32 kMaxLinks = 128;
constexpr u32 kArgumentWords = 480;

struct Arguments { alignas(16) u64 word[kArgumentWords]; };

// A rank's words in device memory. They live there because a graph freezes a kernel's arguments.
struct State {
  u64 finished;  // blocks of counted launches that have ended
  u64 closed;    // 1 after a failure or the end, 2 while suspended: kernels return at once, and touch nothing else
  struct { u64 calls, flagged; } lanes[kMaxLanes];  // collectives so far; those of this lane's lines
  u64 verdict;  // on the latest offer: the number of its first call << 1 | whether all peers made it too
  u64 waiters;  // the threads in a collective's long wait | when the first of them began, in 256 ns << kWaiterBits
  u64 delayed;  // the descriptor's second word of the latest call in which a peer has come last
  u64 stamped, stamped_wait, traced;  // the clock and `Status::waited_ns` at the latest launch; entries of the ring
};

constexpr u32 kWaiterBits = 20;

// How far one lane of a route has come in a launch.
struct Cursor {
  u64 done;   // bytes of the current transfer
  u32 index;  // of that transfer
  u32 spins;  // of the current wait
};

// One lane's pair of FIFOs with one peer. A route's link uses only one of the two.
struct alignas(16) Link {
  u8* mine;    // the port that the peer writes
  u8* theirs;  // the port that we write
  u8 *incoming, *outgoing;  // their slots, which a network may have on the GPU while the ports are on the host
  u64 sent, received;
  u64 credit;  // as last read from our port
  u32* flush;  // a register to write between data and its flag, or null
  u8* outbox;  // the slots in which the peer leaves one copy for many readers, or null
  u16 peer, depth;
  u32 slot_bytes;
  Cursor cursor;
};

// What all of a rank's collectives have in common.
struct Rank {
  State* state;
  Status* status;
  Link* links;           // by lane, then link
  u8 *scratch, *outbox;  // by lane
  u32 scratch_bytes, outbox_bytes;
  u32 lines_at, line_bytes;  // where a port's flagged lines start, and from one call's lines to the next call's
  u16 rank, ranks, link_count, spare;
};

// One way to run a call: how its chunks are divided among lanes and into slices, and by which program.
struct Cut {
  u64 chunk_bytes, share_bytes;
  u32 slice_bytes;
  u32 program;  // a word of the list, where an `Outline` stands on the flagged wire, and a `Program` otherwise
};

enum Wire : u8 { kFlagged, kSlots, kMapped };

// One collective.
struct Task {
  u64 count;
  u8 *input, *output;
  u64 total_bytes;
  u32 shape;
  u32 extras;  // a word of the list, or 0
  Wire wire;
  u8 lanes;
  u8 shift, messages;  // as in a `FlaggedCut`
  u8 spread_from;      // its first lane when calls are spread, which in a list is always on slots
  u8 spare[3];
  Cut cut, spread;
};

// What few calls have.
struct Extras {
  u8* bias;
  u64 scalar;  // an element, or its address
  u32 scalar_is_address;
  u32 declines;  // on the mapped wire, whether peers cannot reach these buffers
  // By link, what to add to the input's and the output's address for that peer, or null.
  const u64* shifts[2];
  Cut fallback;  // on slots, for when any rank declines
};

// A schedule of the flagged wire: pushes from the input, at most one reduction of all ranks, and pulls into the
// output. Pushes and pulls each use a run of links, which wraps around.
struct Outline {
  struct Run { u8 first, count, by_peer; } pushes, pulls;  // `by_peer`: the chunk is the peer's rank, and not 0
  u8 keeps;                                                // whether the input's chunk is copied to the output's
  u8 reduces, forwards;                                    // `forwards`: the result goes to all peers
  u8 input_chunk, output_chunk;
  u8 spare[5];
};

// A schedule of the other wires. Its rounds follow it, in 32-bit words:
//   round     steps | operands << 12 | delay << 24 | `kHasQuantised`; its warp groups; a word per link;
//             two words per step; the operands
//   groups     how many | warps in each << 8 | 2^15 / warps, rounded up << 16
//   link      `Duty` bits | the positions of the outgoing message << 16
//   step      chunk | its first operand << 16 | `kHasQuantised`; sources | targets << 8 | `Step::code` << 16
//   operand   base | shift << `kShiftAt` | `kIsQuantised` | index << 16: the address is the base's start + index * the
//             base's stride. Only a step with quantised operands has shifts here
// A round with more than `kMaxOperands` is cut into several, of which the first waits and the last posts.
struct Program {
  u32 words;
  u32 lag;  // the longest delay
};
constexpr u32 kMaxOperands = 512;
enum BaseIndex : u32 { kInputBase, kOutputBase, kBiasBase, kScratchBase, kOutboxBase, kFirstLinkBase };
constexpr u32 kLinkBases = 3;  // in, out, and the peer's outbox
enum Duty : u32 { kAwaitMessage = 1, kAwaitRoom = 2, kConsume = 4, kPost = 8, kPublish = 16, kCarriesQuantised = 32 };
constexpr u32 kBaseMask = 0x3ff, kShiftAt = 10, kIsQuantised = 1 << 15, kHasQuantised = 1u << 31;

// The rank whose first launch in a graph this is, or nulls.
struct Replay {
  State* state;
  Status* status;
};

// A collective on the flagged wire.
struct FlaggedCall {
  u8 *input, *output;
  u32 count, shape;
};

// How its chunks are divided among the lanes from `first_lane` on.
struct FlaggedCut {
  u32 total_bytes, chunk_bytes, share_bytes;
  u8 shift;  // each message has 2^shift threads
  u8 first_lane, lanes;
  u8 messages;  // the most that a block moves side by side
  Outline outline;
};

struct FlaggedTask {
  FlaggedCall call;
  FlaggedCut cut, spread;
};

// The arguments of the flagged kernels. Its tasks follow it. With an offer, so do two bytes for each lane: the index of
// its first spread task, and that behind its last.
struct FlaggedLaunch {
  Replay replay;
  Rank rank;
  u16 threads, blocks, tasks;
  u16 counted;  // whether blocks count themselves out
  u64 offer;    // as `Calls::offer`
};

// The arguments of the collective kernel. Its list has programs and extras, then items, then the `State` of each
// rank in which blocks count themselves out.
struct ListLaunch {
  Replay replay;
  // The list, or null if it follows here. Behind it each block sets a word when it has no more use for it.
  u64* pinned;
  u32 words, first_item;
  u64 counted;
};

// Work for a run of blocks. Each block does its items in order.
struct Item {
  u32 words;
  u32 has_transfers;
  u32 first_block, blocks;
};

// Collectives of one rank. Its tasks follow it. With an offer, so does the index of each lane's first spread task,
// in 16 bits.
struct Calls {
  Item item;
  Rank rank;
  u32 count;
  u32 offer;  // a hash of the calls and their lanes, or 0
};

// Sends and receives, of any ranks. Its routes follow it. A strand is one lane of one route.
struct Transfers {
  Item item;
  u32 routes, strands;
};

struct Route {
  State* state;
  Status* status;
  Link* links;  // by lane
  u32 first_strand, sends;
  u32 transfers, count;  // the word of the item at which its transfers start, and how many they are
};

struct Transfer {
  u8* buffer;
  u64 count, share_bytes;
  u32 shape;
  u16 element_bytes, lanes;
};

// The arguments of the stamp kernel. Three words follow for each call: its descriptor, and `Entry::choice` of
// src/trace/ring.rs | how many of the launch's collectives are left from it on << 32.
struct Stamp {
  State* state;
  Status* status;
  u64* ring;
  u32 counted, calls;  // before a launch there are no calls
};
constexpr u32 kRingEntries = 1 << 14, kRingHeadWords = 16, kEntryWords = 8;

// The first arguments, as a T. No pointer to them is kept, or they would all be copied to local memory.
template <class T> DEVICE T leading(const Arguments& arguments) {
  struct { u64 word[sizeof(T) / 8]; } words;
  UNROLLED for (u32 i = 0; i < sizeof(T) / 8; i++) words.word[i] = arguments.word[i];
  return bit_cast<T>(words);
}

// The same from the word `first` on, which is known only at run time. Unlike the first ones, these take registers.
template <class T> DEVICE T argument_at(const Arguments& arguments, u32 first) {
  struct { u64 word[sizeof(T) / 8]; } words;
  UNROLLED for (u32 i = 0; i < sizeof(T) / 8; i++) words.word[i] = opaque(arguments.word[first + i]);
  return bit_cast<T>(words);
}
