// `convoke_transfer`: the sends and receives of one group.
//
// They must progress together on however few blocks, so a block never waits for one of them: each turn
// it polls all that it holds, and moves a slot for each that is ready.
#pragma once
#include "link.h"
#include "step.h"

constexpr u32 kMaxTransfers = 64;  // no block has fewer threads
static_assert(sizeof(Transfers) + kMaxTransfers * sizeof(Transfer) <= sizeof(Arguments));

// A block's shared memory. Thread t minds transfer t.
struct Exchange {
  union {
    struct {
      Transfers all;
      Transfer transfers[kMaxTransfers];
    } launch;
    u64 words[kArgumentWords];
  };
  u8* moves[kMaxTransfers][2];  // from, to
  u32 bytes[kMaxTransfers];     // to move this turn
  bool open[kMaxTransfers];
  u32 busy[2];  // the last turn in which any transfer was open, by the turn's parity
};

// One lane of one transfer.
class Mover {
 public:
  METHOD Mover(const Transfer& transfer, u32 lane) : transfer_(transfer), lane_(lane) {
    u64 total = transfer.count * transfer.element_bytes;
    u64 share = ((total + transfer.lanes - 1) / transfer.lanes + 127) & ~127ull;
    at_ = lesser(lane * share, total);
    end_ = lesser(at_ + share, total);
  }

  // Whether the next slot can move. If so, says from where to where, and how much.
  METHOD bool poll(Pair& theirs, u8* (&move)[2], u32& bytes) {
    // After a transfer that gave up halfway, the peer would take this one's data for the rest of that one.
    if (!loaded_) link_ = transfer_.links[lane_], loaded_ = !load_relaxed(&transfer_.state->closed);
    if (!loaded_) return false;
    bool sends = transfer_.sends;
    if (!(sends ? has_room(link_, link_.depth - 1) : arrived(link_, theirs))) return false;
    move[!sends] = transfer_.buffer + at_;
    move[sends] = sends ? slot(link_, link_.theirs, link_.sent) : slot(link_, link_.mine, link_.received);
    bytes = lesser<u64>(end_ - at_, link_.slot_bytes);
    return true;
  }

  // Posts or frees the slot that has moved. Returns whether more is to come.
  METHOD bool advance(Pair descriptor, u32 bytes) {
    Link& kept = transfer_.links[lane_];
    if (transfer_.sends) {
      publish(link_);
      post(link_, {descriptor, {(bytes + 15) & ~15u, 0}});
      kept.sent = link_.sent, kept.credit = link_.credit;
    } else {
      consume(link_);
      kept.received = link_.received;
    }
    return (at_ += bytes) < end_;
  }

  METHOD u32 peer() const { return link_.peer; }

 private:
  const Transfer& transfer_;
  Link link_ = {};
  u64 at_, end_;
  u32 lane_;
  bool loaded_ = false;
};

// Transfers with one peer in one direction share FIFOs, and go in the order in which they were made.
DEVICE bool is_next(const Exchange& exchange, u32 index) {
  const Transfer* transfers = exchange.launch.transfers;
  ROLLED for (u32 i = 0; i < index; i++)
    if (exchange.open[i] && transfers[i].links == transfers[index].links) return false;
  return true;
}

DEVICE void run_transfers(Exchange& exchange, const Arguments& arguments) {
  u32 me = thread_index(), count = (u32)arguments.word[0], blocks = arguments.word[0] >> 32, threads = (u32)arguments.word[1];
  ROLLED for (u32 i = me; i < (sizeof(Transfers) + count * sizeof(Transfer)) / 8; i += threads) exchange.words[i] = arguments.word[i];
  if (me < 2) exchange.busy[me] = 0;
  block_barrier();

  const Transfer& transfer = exchange.launch.transfers[me < count ? me : 0];
  u32 lane = (block_index() + blocks - transfer.first_block) % blocks;
  bool mine = me < count && lane < transfer.lanes, open = mine && !load_relaxed(&transfer.state->closed);
  Caller caller = {transfer.state, transfer.status, {transfer.count, transfer.shape}};
  Mover mover(transfer, lane);
  Patience patience(caller);
  for (u32 turn = 1;; turn++) {
    if (me < count) exchange.open[me] = open;
    if (open) exchange.busy[turn % 2] = turn;
    block_barrier();
    if (exchange.busy[turn % 2] != turn) break;

    bool ready = false;
    u32 bytes = 0;
    if (open && is_next(exchange, me)) {
      Pair theirs = caller.descriptor;
      ready = mover.poll(theirs, exchange.moves[me], bytes);
      open = ready ? agrees(caller, mover.peer(), theirs) : patience.lasts(mover.peer());
      ready &= open;
    }
    if (me < count) exchange.bytes[me] = ready ? bytes : 0;
    block_barrier();

    ROLLED for (u32 i = 0; i < count; i++) {
      u8* const* move = exchange.moves[i];
      if (exchange.bytes[i]) copy({move, move + 1, 1, 1, ((u64)move[0] | (u64)move[1]) % kSectorBytes != 0}, exchange.bytes[i], {me, threads});
    }
    block_barrier();
    if (!ready) continue;
    patience.rest();
    open = mover.advance(caller.descriptor, bytes);
  }
  if (mine && exchange.launch.all.counted) count_finished(transfer.state);
}
