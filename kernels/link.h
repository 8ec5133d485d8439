// The device's side of a FIFO, and of waiting. transports/src/fifo.rs describes the protocol.
#pragma once
#include "clock.h"
#include "layout.h"

// Who is waiting, for a report.
struct Caller {
  State* state;
  Status* status;
  Pair descriptor;
};

// `calls` is how many collectives the rank has made before this one.
template <class Call> DEVICE Caller caller_of(const Rank& rank, const Call& call, u64 calls) {
  return {rank.state, rank.status, {call.count, (calls & 0xffffff) << 32 | call.shape}};
}

// Stores a lane's counts, once all of its threads have read them. Lane 0 also counts for the lanes from `lanes` on,
// which sit the launch out, so that all of a rank's lanes give a call the same number. For each `member` of one warp.
DEVICE void count_calls(State* state, u32 lane, u32 lanes, u64 calls, u64 flagged, u32 member) {
  if (member == 0) state->lanes[lane] = {calls, flagged};
  if (lane == 0) ROLLED for (u32 i = lanes + member; i < kMaxLanes; i += 32) state->lanes[i].calls = calls;
}

// The abort word, if the launch begins a replay. It comes from the host, so a block asks early and looks late.
DEVICE u64 abort_of(Replay replay) {
  return replay.status ? load_relaxed(replay.status->abort_copies[block_index() % kAbortCopies]) : 0;
}

// Whether the rank is closed. A replay of a rank that has failed or ended must do nothing. So must that of a
// suspended rank, whose resume finds the changed word and reports it.
DEVICE bool check_closed(State* state, Replay replay, u64 abort) {
  bool is_closed = load_relaxed(&state->closed) | abort;
  if (is_closed && replay.status) store_relaxed(&state->closed, 1);
  return is_closed;
}

constexpr u32 kNobody = ~0u;

DEVICE Record* record_of(Status* status, u32 peer) { return (Record*)(status + 1) + peer; }

// Says that a wait is over. Threads share a record with no atomics, so each checks what it wrote.
OUTLINED void end_wait(Status* status, u32 peer) {
  Record* record = record_of(status, peer);
  for (u64 beat; beat = load_relaxed(&record->beat), beat != load_relaxed(&record->ended); fence_full())
    store_relaxed(&record->ended, beat);
}

// Tells the service proxy that a call still waits for `peer`, unless an abort of `level` or more ends it.
OUTLINED bool report_wait(State* state, Status* status, u64 count, u64 shape, u32 peer, u32 level) {
  if (level == kStop && load_relaxed(&state->closed)) return false;
  if (load_relaxed(&status->abort) >= level) {
    store_relaxed(&state->closed, 1);
    return false;
  }
  Record* record = record_of(status, peer);
  store_pair(record->call, {count, shape});
  u64 beat = load_relaxed(&record->beat);
  fence_release();  // pairs with the service proxy's acquiring load of the beat
  store_relaxed(&record->beat, beat + 1);
  store_relaxed(&status->waited, 1);
  return true;
}

DEVICE bool report_wait(const Caller& caller, u32 peer, u32 level) {
  return report_wait(caller.state, caller.status, caller.descriptor.first, caller.descriptor.second, peer, level);
}

// A rank's delay lasts from when the first of its threads reports a collective's wait, until the last has ended one.
OUTLINED void begin_delay(State* state) {
  u64 before = add_device(&state->waiters, 1);
  if (before << (64 - kWaiterBits) == 0) add_device(&state->waiters, (nanoseconds() >> 8 << kWaiterBits) - before);
}

// The peer of that last thread has come last. Only people read the figures, so a rare race is no harm.
OUTLINED void end_delay(State* state, Status* status, u64 call, u32 peer) {
  end_wait(status, peer);
  u64 before = add_device(&state->waiters, ~0ull) - 1;
  if (before << (64 - kWaiterBits) != 0) return;
  Record* record = record_of(status, peer);
  u64 time = ((nanoseconds() >> 8 << kWaiterBits) - before) >> kWaiterBits << 8, is_new = swap_device(&state->delayed, call + 1) != call + 1;
  Pair own = load_pair(&status->waited_ns), theirs = load_pair(&record->delay_ns);
  u64 wait = (time & ~kPeerBits) | peer;  // as `Status::take_longest_wait` in src/status has it
  store_pair(&status->waited_ns, {own.first + time, wait > own.second ? wait : own.second});
  store_pair(&record->delay_ns, {theirs.first + time, theirs.second + is_new});
}

// One thread's wait. Now and then it reports itself, and looks for an abort.
class SpinWait {
 public:
  METHOD explicit SpinWait(const Caller& caller) : caller_(caller) {}
  METHOD ~SpinWait() { rest(); }

  // Whether to look for `peer` again.
  METHOD bool lasts(u32 peer, u32 level = kStop) { return spins() || looks(peer, level); }

  // The quick half of `lasts`: false when it is time for the slow one.
  METHOD bool spins() {
    relax();
    return ++spins_ % kSpinsPerLook != 0;
  }

  METHOD bool looks(u32 peer, u32 level = kStop) {
    // A thread that turns to another peer goes on waiting, and must not end the rank's delay.
    if (reported_ == kNobody) begin_delay(caller_.state);
    else if (peer != reported_) end_wait(caller_.status, reported_);
    reported_ = peer;
    return report_wait(caller_, peer, level);
  }

  METHOD void rest() {
    if (reported_ != kNobody) end_delay(caller_.state, caller_.status, caller_.descriptor.second, reported_);
    reported_ = kNobody;
  }

 private:
  const Caller& caller_;
  u32 spins_ = 0, reported_ = kNobody;
};

// The four words that head a message.
struct Header {
  Pair descriptor;
  Pair extra;  // the length for a network's proxy, and `kSpreads`; addresses on the mapped wire
};

DEVICE u64* cell(u8* port, u64 message) { return (u64*)(port + kCellsAt + (u32)message % kCells * kCellBytes); }

// The depth is a power of two.
DEVICE u32 slot_offset(const Link& link, u64 message) { return ((u32)message & (link.depth - 1)) * link.slot_bytes; }

// Whether at most `outstanding` of our messages are unconsumed. Our writes depend on the answer, which
// keeps them behind the peer's reads.
DEVICE bool has_room(Link& link, u32 outstanding) {
  if (link.sent - link.credit <= outstanding) return true;
  link.credit = load_relaxed((u64*)(link.mine + kCreditAt));
  return link.sent - link.credit <= outstanding;
}

// A peer that was heard in a call has consumed all that was sent before that call. Knowing so spares small
// calls every look at the credit.
DEVICE void infer_credit(Link& link, u64 sent_before) {
  if (link.credit < sent_before) link.credit = sent_before;
}

// Orders the block's writes, which a barrier has gathered, before the next header. Pairs with `arrived`.
DEVICE void publish(const Link& link) {
  fence_release();
  if (!link.flush) return;
  store_register(link.flush, 1);
  fence_release();
}

DEVICE void write_header(const Link& link, u32 message, Header header) {
  u64* at = cell(link.theirs, message);
  u64 tag = (u8)(message + 1);
  store_pair(at + 2, {header.extra.first << 8 | tag, header.extra.second << 8 | tag});
  store_pair(at, {header.descriptor.first << 8 | tag, header.descriptor.second << 8 | tag});
}

DEVICE void post(Link& link, Header header) { write_header(link, link.sent++, header); }

DEVICE bool untag(Pair& words, u64 message) {
  bool fresh = (u8)words.first == (u8)(message + 1) && (u8)words.second == (u8)(message + 1);
  words = {words.first >> 8, words.second >> 8};
  return fresh;
}

// Reads a message's descriptor, if it is there. If it `Acquires`, so are its slot and all earlier ones after that.
template <bool Acquires = true> DEVICE bool arrived(const Link& link, u64 message, Pair& descriptor) {
  descriptor = Acquires ? poll_pair(cell(link.mine, message)) : peek_pair(cell(link.mine, message));
  if (!untag(descriptor, message)) return false;
  if (Acquires) acquire_polled();
  return true;
}

DEVICE bool arrived(const Link& link, Pair& descriptor) { return arrived(link, link.received, descriptor); }

DEVICE bool arrived(const Link& link, Header& header) {
  header.extra = load_pair(cell(link.mine, link.received) + 2);
  return arrived(link, header.descriptor) && untag(header.extra, link.received);
}

// Frees the messages' slots. The block's reads of them have all returned: a barrier followed their use.
DEVICE void consume(Link& link, u32 messages = 1) {
  store_relaxed((u64*)(link.theirs + kCreditAt), link.received += messages);
}

DEVICE void keep_counters(Link& kept, const Link& link) {
  kept.sent = link.sent, kept.received = link.received, kept.credit = link.credit;
}

DEVICE bool same(Pair a, Pair b) { return a.first == b.first && a.second == b.second; }

// The first thread to meet a mismatch closes the rank and reports it.
OUTLINED void report_fault(State* state, Status* status, u64 count, u64 shape, u64 their_count, u64 their_shape, u32 peer) {
  if (swap_device(&state->closed, 1) != 0) return;
  store_pair(status->mine, {count, shape});
  store_pair(status->theirs, {their_count, their_shape});
  fence_release();  // pairs with the host's acquiring load of `faulted`
  store_relaxed(&status->faulted, peer + 1);
  fence_full();  // the host can read the fault before the stream is released
}

// Whether the peer makes our call.
DEVICE bool agrees(const Caller& caller, u32 peer, Pair theirs) {
  if (same(caller.descriptor, theirs)) return true;
  report_fault(caller.state, caller.status, caller.descriptor.first, caller.descriptor.second, theirs.first, theirs.second, peer);
  return false;
}

// Waits until the link has `room` for a message and has delivered a `message`, as far as it is asked. An acquire empties
// the block's cache, so a message that has no slot does without.
template <bool Acquires = true> DEVICE bool await(const Caller& caller, Link& link, bool room, u32 outstanding, bool message) {
  Pair theirs;
  for (SpinWait wait(caller);;) {
    if (room && has_room(link, outstanding)) room = false;
    if (message && arrived<Acquires>(link, link.received, theirs)) {
      if (!agrees(caller, link.peer, theirs)) return false;
      message = false;
    }
    if (!room && !message) return true;
    if (!wait.lasts(link.peer)) return false;
  }
}

// Counts a block's end, after a barrier. Pairs with the wait kernel.
DEVICE void count_finished(State* state) {
  fence_device();
  add_device(&state->finished, 1);
}
