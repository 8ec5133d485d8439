// The offer to spread a group's calls: to run them side by side, each on lanes of its own.
//
// All ranks must then spread the same calls, and peers may have grouped theirs differently. So each lane tells its
// peers what the rank offers. If they all offer the same, that settles it. Otherwise the lane follows the verdict of
// lane 0, which is the only one that every peer is sure to run.
//
// A message may overtake the offer, so its header says whether the call is spread.
#pragma once
#include "link.h"

// The second extra word in the header of a spread call. No address has this value.
constexpr u64 kSpreads = (1ull << 56) - 2;

// One lane's offer.
struct Offer {
  u64 calls;  // how many collectives the rank has made before these
  u32 hash, lane;

  // As it stands in a port.
  METHOD u64 word() const { return (calls + 1) << 32 | hash; }
};

DEVICE u64 offer_of(const Link& link) { return load_relaxed((const u64*)(link.mine + kOfferAt)); }

DEVICE void make_offer(Offer offer, const Link& link) { store_relaxed((u64*)(link.theirs + kOfferAt), offer.word()); }

// A lane that has failed gives none: it has closed the rank, which ends the other lanes too.
DEVICE void give_verdict(State* state, Offer offer, bool spreads) { store_relaxed(&state->verdict, (offer.calls + 1) << 1 | spreads); }

// A peer that makes no offer begins the first call, with a message to every rank.
DEVICE bool hears_on_first_lane(const Caller& caller, Offer offer, const Link& link, u32& has_failed) {
  for (SpinWait wait(caller);;) {
    u64 theirs = offer_of(link);
    Pair extra = peek_pair(cell(link.mine, link.received) + 2);
    if (theirs >> 32 == offer.word() >> 32) return theirs == offer.word();
    if (untag(extra, link.received)) return extra.second == kSpreads;
    if (!wait.lasts(link.peer)) return has_failed = 1, false;
  }
}

// Lane 0 reports the wait.
DEVICE bool hears_on_other_lane(State* state, Offer offer, const Link& link, u32& has_failed) {
  for (;; relax()) {
    u64 theirs = offer_of(link), verdict = load_relaxed(&state->verdict), closed = load_relaxed(&state->closed);
    if (theirs == offer.word()) return true;
    if (verdict >> 1 == offer.calls + 1) return verdict & 1;
    if (closed) return has_failed = 1, false;
  }
}

// Whether the peer makes the same offer. All links together give the same answer on all lanes of all ranks that made it.
DEVICE bool hears_offer(const Caller& caller, Offer offer, const Link& link, u32& has_failed) {
  return offer.lane == 0 ? hears_on_first_lane(caller, offer, link, has_failed) : hears_on_other_lane(caller.state, offer, link, has_failed);
}
