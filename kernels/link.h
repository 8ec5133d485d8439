// The device's side of a FIFO, and of waiting. transports/src/fifo.rs describes the protocol.
#pragma once
#include "layout.h"

// Who is waiting, for a report.
struct Caller {
  State* state;
  Status* status;
  Pair descriptor;
};

// One thread's wait. Now and then it tells the service proxy whom it waits for, and looks for an abort.
class Patience {
 public:
  METHOD explicit Patience(const Caller& caller) : caller_(caller) {}
  METHOD ~Patience() { rest(); }

  // Whether to look for `peer` again. Only an abort of `level` or more ends the wait.
  METHOD bool lasts(u32 peer, u64 level = kStop) {
    relax();
    if (++spins_ % kSpinsPerLook != 0) return true;
    if (level == kStop && load_relaxed(&caller_.state->closed)) return false;
    if (load_relaxed(&caller_.status->abort) >= level) {
      store_relaxed(&caller_.state->closed, 1);
      return false;
    }
    if (peer != reported_) rest();
    Record* record = records() + (reported_ = peer);
    store_pair(record->call, caller_.descriptor);
    u64 beat = load_relaxed(&record->beat);
    fence_release();  // pairs with the service proxy's acquiring load of the beat
    store_relaxed(&record->beat, beat + 1);
    store_relaxed(&caller_.status->waited, 1);
    return true;
  }

  // Whether `lasts` has just taken its slow turn.
  METHOD bool has_looked() const { return spins_ % kSpinsPerLook == 0; }

  // Withdraws the report. Threads share a record with no atomics, so each checks what it wrote.
  METHOD void rest() {
    if (reported_ == kNobody) return;
    Record* record = records() + reported_;
    for (u64 beat; beat = load_relaxed(&record->beat), beat != load_relaxed(&record->ended); fence_full())
      store_relaxed(&record->ended, beat);
    reported_ = kNobody;
  }

 private:
  static constexpr u32 kNobody = ~0u;
  METHOD Record* records() const { return (Record*)(caller_.status + 1); }

  const Caller& caller_;
  u32 spins_ = 0, reported_ = kNobody;
};

// The four words that head a message.
struct Header {
  Pair descriptor;
  Pair extra;  // the length for a network's proxy; addresses on the mapped wire
};

DEVICE u64* cell(u8* port, u64 message) { return (u64*)(port + kCellsAt + (u32)message % kCells * kCellBytes); }

// The depth is a power of two.
DEVICE u8* slot(const Link& link, u8* port, u64 message) {
  return port + kDataAt + ((u32)message & (link.depth - 1)) * link.slot_bytes;
}

DEVICE u8* lines(const Link& link, u8* port, u64 message) {
  return port + kDataAt + link.depth * link.slot_bytes + (u32)message % kCells * link.line_bytes;
}

// A line's flag is never zero. It wraps after the first few messages, so that every test crosses a wrap.
DEVICE u32 flag(u64 message) { return (u32)(message - 32) | 1u << 31; }

// A receiver wipes each cell's lines twice per wrap, so that no stale flag survives to come round again.
DEVICE bool wipes(u64 message) { return (u32)(message - 40) % (1u << 30) < kCells; }

// Whether at most `outstanding` of our messages are unconsumed. Our writes depend on the answer, which
// keeps them behind the peer's reads.
DEVICE bool has_room(Link& link, u32 outstanding) {
  if (link.sent - link.credit <= outstanding) return true;
  link.credit = load_relaxed((u64*)(link.mine + kCreditAt));
  return link.sent - link.credit <= outstanding;
}

// Orders the block's writes, which a barrier has gathered, before the next header. Pairs with `arrived`.
DEVICE void publish(const Link& link) {
  fence_release();
  if (!link.flush) return;
  store_register(link.flush, 1);
  fence_release();
}

DEVICE void post(Link& link, Header header) {
  u64* at = cell(link.theirs, link.sent);
  u64 tag = (u8)++link.sent;
  store_pair(at + 2, {header.extra.first << 8 | tag, header.extra.second << 8 | tag});
  store_pair(at, {header.descriptor.first << 8 | tag, header.descriptor.second << 8 | tag});
}

DEVICE bool untag(Pair& words, u64 message) {
  bool fresh = (u8)words.first == (u8)(message + 1) && (u8)words.second == (u8)(message + 1);
  words = {words.first >> 8, words.second >> 8};
  return fresh;
}

// Reads the next message's descriptor, if it is there. After that, so is its slot.
DEVICE bool arrived(const Link& link, Pair& descriptor) {
  const u64* at = cell(link.mine, link.received);
  descriptor.first = load_relaxed(at);
  descriptor.second = load_acquire(at + 1);
  return untag(descriptor, link.received);
}

DEVICE bool arrived(const Link& link, Header& header) {
  header.extra = load_pair(cell(link.mine, link.received) + 2);
  return arrived(link, header.descriptor) && untag(header.extra, link.received);
}

// Frees the message's slot. The block's reads of it have all returned: a barrier followed their use.
DEVICE void consume(Link& link) { store_relaxed((u64*)(link.theirs + kCreditAt), ++link.received); }

DEVICE bool same(Pair a, Pair b) { return a.first == b.first && a.second == b.second; }

// Whether the peer makes our call. If not, the first thread to notice closes the rank and reports it.
DEVICE bool agrees(const Caller& caller, u32 peer, Pair theirs) {
  if (same(caller.descriptor, theirs)) return true;
  if (swap_device(&caller.state->closed, 1) == 0) {
    store_pair(caller.status->mine, caller.descriptor);
    store_pair(caller.status->theirs, theirs);
    fence_release();  // pairs with the host's acquiring load of `faulted`
    store_relaxed(&caller.status->faulted, peer + 1);
    fence_full();  // the host can read the fault before the stream is released
  }
  return false;
}

// Counts a block's end, after a barrier. Pairs with `convoke_wait`.
DEVICE void count_finished(State* state) {
  fence_device();
  add_device(&state->finished, 1);
}
