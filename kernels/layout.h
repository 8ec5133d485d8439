// What the host and the kernels both read. Each struct has a twin in Rust, named beside it.
#pragma once
#include "platform.h"

// A port: what one peer writes for one lane. transports/src/fifo.rs
constexpr u32 kCreditAt = 0;      // how many of our messages the peer has consumed
constexpr u32 kWithdrawnAt = 64;  // nonzero once the peer's buffers are off limits
constexpr u32 kCellsAt = 128;     // the headers of messages
constexpr u32 kCells = 8;
constexpr u32 kCellBytes = 128;
constexpr u32 kDataAt = kCellsAt + kCells * kCellBytes;  // the slots, then the flagged lines of two calls

// src/status.rs
constexpr u32 kStop = 1, kAbandon = 2;
struct Record { u64 beat, ended, call[2]; };
struct Status { u64 abort, faulted, mine[2], theirs[2], waited, spare; };  // then a Record per rank

// The rest: src/executor/gpu/layout.rs
constexpr u32 kMaxLanes = 64;
constexpr u32 kMaxLinks = 128;
constexpr u32 kArgumentWords = 480;

struct Arguments { alignas(16) u64 word[kArgumentWords]; };

// A rank's words in device memory. They live there because a graph freezes a kernel's arguments.
struct State {
  u64 finished;  // blocks of counted launches that have ended
  u64 closed;    // nonzero after a failure or the end: kernels return at once, and touch nothing else
  struct { u64 calls, flagged; } lanes[kMaxLanes];  // collectives so far; those of this lane's lines
};

// One lane's pair of FIFOs with one peer. A route's link uses only one of the two.
struct alignas(16) Link {
  u8* mine;    // the port that the peer writes
  u8* theirs;  // the port that we write
  u64 sent, received;
  u64 credit;  // as last read from our port
  u32* flush;  // a register to write between data and its flag, or null
  u32 peer, depth, slot_bytes, spare;
};

// What one rank's part in the launch of a collective starts with. A launch has one part for each rank that a
// group has put on its stream.
struct Head {
  u32 words, lanes;  // 64-bit words to the next rank's part; blocks
  State* state;
  Link* links;  // by lane, then link
  u16 link_count, counted;  // whether blocks count themselves out
  u32 threads;
  Status* status;
  u64 count;
  u32 shape, ranks;
  u8 *input, *output;
  u64 total_bytes, chunk_bytes, share_bytes;
};

// For `convoke_flagged`: a schedule, sorted into pushes, at most one reduction, and pulls. An address is that
// of a message's lines in lane 0.
//   push   an address, or 0 for the own output | that output's chunk << 56 | the input's chunk << 60
//   pull   an address | the peer << 56 | the output's chunk << 60
// Sources are by rank. The own place, and those past the last rank, repeat a peer's address.
constexpr u32 kMaxFlaggedRanks = 8;
struct FlaggedTask {
  Head head;
  u32 port_bytes, line_bytes;  // from lane to lane, and from one call's lines to the next call's
  u8 pushes, reduces, forwards, pulls;
  u8 rank, input_chunk, output_chunk;  // of the reduction
  u8 shift;                            // a share has at most 2^shift lines
  u64 push[kMaxFlaggedRanks], source[kMaxFlaggedRanks], forward[kMaxFlaggedRanks], pull[kMaxFlaggedRanks];
};

// For `convoke_collective`. Its program follows it unless it is in pinned memory, and is rounds of 32-bit words:
//   round     steps | operands << 16; its crews; a word per link; two words per step; the operands
//   crews     how many | warps in each << 8 | 2^15 / warps, rounded up << 16
//   link      `Duty` bits | the positions of the outgoing message << 16
//   step      chunk | its first operand << 16; sources | targets << 8 | `Step::code` << 16
//   operand   base | index << 16: the address is the base's start + index * the base's stride
// A round with more than `kMaxOperands` is cut into several, of which the first waits and the last posts.
constexpr u32 kMaxOperands = 512;
constexpr u32 kScratchBase = 3, kFirstLinkBase = 4;  // input, output, bias, scratch; then in and out of each link
enum Duty : u32 { kAwaitMessage = 1, kAwaitRoom = 2, kConsume = 4, kPost = 8 };
struct Task {
  Head head;
  const u32* program;  // or null
  u8 *bias, *scratch;
  u64 scalar;  // an element, or its address
  u32 slice_bytes, scratch_bytes;
  u32 program_words;
  u16 scalar_is_address, mapped;
  // On the mapped wire: by link, what to add to the input's and the output's address for that peer, or null.
  const u64* shifts[2];
  // Whether peers cannot reach these buffers; and where the task is that runs if any rank says so.
  u32 declines, fallback_word;  // which is the part's end if there is none
};

// One send or receive in a launch of `convoke_transfer`, behind a `Transfers`.
struct Transfer {
  State* state;
  Status* status;
  Link* links;  // by lane
  u8* buffer;
  u64 count;
  u32 shape;
  u8 element_bytes, sends, lanes, first_block;
};
struct Transfers { u32 count, blocks, threads, counted; };

static_assert(sizeof(State) == 1040 && sizeof(Link) == 64 && sizeof(Head) == 96);
static_assert(sizeof(FlaggedTask) == 368 && sizeof(Task) == 168 && sizeof(Transfer) == 48);
