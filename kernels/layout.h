// What the host and the kernels both read. Each struct has a twin in Rust, named beside it.
#pragma once
#include "platform.h"

// A port: what one peer writes for one lane. transports/src/fifo.rs
constexpr u32 kCreditAt = 0;      // how many of our messages the peer has consumed
constexpr u32 kWithdrawnAt = 64;  // nonzero once the peer's buffers are off limits
constexpr u32 kCellsAt = 128;     // the headers of messages
constexpr u32 kCells = 8;
constexpr u32 kCellBytes = 128;
constexpr u32 kDataAt = kCellsAt + kCells * kCellBytes;  // the slots, then the flagged lines

// src/status.rs
constexpr u64 kStop = 1, kAbandon = 2;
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
  u64 sequence[kMaxLanes];
};

// One lane's pair of FIFOs with one peer. A route's link uses only one of the two.
struct alignas(16) Link {
  u8* mine;    // the port that the peer writes
  u8* theirs;  // the port that we write
  u64 sent, received;
  u64 credit;  // as last read from our port
  u32* flush;  // a register to write between data and its flag, or null
  u32 peer, depth, slot_bytes, line_bytes;
};

enum Wire : u32 { kFlagged, kSlots, kMapped };
enum Action : u32 { kCombine, kComplete, kScale, kAdd };
enum Type : u32 { kI8, kU8, kI32, kU32, kI64, kU64, kF16, kF32, kF64, kBf16, kF8E4M3, kF8E5M2 };
enum Op : u32 { kSum, kProd, kMax, kMin, kAvg, kAnd, kOr, kXor };

// One rank's part in a launch of `convoke_collective`. Its program follows it, then the next task.
//
// A program is rounds of 32-bit words:
//   round     its length, its steps, a word per link, each step's offset in the round, the steps
//   link      (low half) 1 if a message comes in; (high half) 1 + the positions of the one going out
//   step      its chunk; sources | targets << 12 | action << 24; the operands
//   operand   base | index << 16: the address is the base's start + index * the base's stride
struct Task {
  u32 words, lanes;  // 64-bit words to the next task; blocks
  State* state;
  Link* links;  // by lane, then link
  u32 link_count, threads;
  Status* status;
  u8* buffers[3];  // input, output, bias
  u8* scratch;
  const u32* program;  // null when it follows the task
  u64 scalar;          // an element, or its address
  u64 count;
  u64 total_bytes, chunk_bytes, share_bytes;
  u32 slice_bytes, scratch_bytes;
  u32 shape, ranks;
  u32 program_words, wire;
  u32 counted, scalar_is_address;
};
constexpr u32 kScratchBase = 3, kFirstLinkBase = 4;  // then two bases per link: incoming, outgoing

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

static_assert(sizeof(Link) == 64 && sizeof(Task) == 152 && sizeof(Transfer) == 48);
