// The flagged kernels: small collectives of one rank, with all that they need to know in their arguments.
//
// One call has a kernel of its own, because there every argument has a fixed place and takes no register.
#pragma once
#include "flagged.h"
#include "offer.h"

// A block's shared memory. Each word is for one barrier, which all threads leave with the same answer.
struct Votes { u32 was_closed, has_declined, offer_has_failed, call_has_failed; };

// What a block knows of its lane. Each of the first threads minds a `link`.
struct Lane {
  Link *links, link;
  u64 calls, flagged;  // as in `State::lanes`
  bool is_open;
};

// In a replay, and if all threads must `agree` on whether the rank is open, it ends with a barrier. The first thread has
// the `abort` word.
DEVICE Lane open_lane(Votes& votes, const FlaggedLaunch& launch, bool agree, u64 abort) {
  const Rank& rank = launch.rank;
  Link *links = rank.links + block_index() * rank.link_count, link = {};
  if (thread_index() < rank.link_count) link = links[thread_index()];
  Pair counts = load_pair(&rank.state->lanes[block_index()].calls);
  // Before the branch, so that all three loads share one trip to memory.
  bool is_closed = load_relaxed(&rank.state->closed);
  if (agree || launch.replay.state) {
    if (thread_index() == 0) votes = {check_closed(rank.state, launch.replay, abort)};
    block_barrier();
    is_closed = votes.was_closed;
  }
  return {links, link, counts.first, counts.second, !is_closed};
}

// The lane has had a part in `bursts` of the launch's calls.
DEVICE void close_lane(const FlaggedLaunch& launch, const Lane& lane, u32 bursts) {
  if (lane.is_open && thread_index() < 32)
    count_calls(launch.rank.state, block_index(), launch.blocks, lane.calls + launch.tasks, lane.flagged + bursts, thread_index());
  if (!launch.counted) return;
  block_barrier();
  if (thread_index() == 0) count_finished(launch.rank.state);
}

DEVICE void run_flagged(Votes& votes, const Arguments& arguments) {
  struct Used { FlaggedLaunch launch; FlaggedCall call; FlaggedCut cut; };
  const auto [launch, call, cut] = leading<Used>(arguments);
  Lane lane = open_lane(votes, launch, false, thread_index() == 0 ? abort_of(launch.replay) : 0);
  Caller caller = caller_of(launch.rank, call, lane.calls);
  run_burst({launch.rank, call, cut, lane.links, block_index(), launch.threads, caller, (u32)lane.flagged}, lane.is_open, false, lane.link);
  close_lane(launch, lane, 1);
}

// The word of the arguments at which a task starts.
DEVICE u32 task_at(u32 index) { return (sizeof(FlaggedLaunch) + index * sizeof(FlaggedTask)) / 8; }

DEVICE FlaggedCall call_of(const Arguments& arguments, u32 index) { return argument_at<FlaggedCall>(arguments, task_at(index)); }

DEVICE FlaggedCut cut_of(const Arguments& arguments, u32 index, bool spreads) {
  return argument_at<FlaggedCut>(arguments, task_at(index) + (sizeof(FlaggedCall) + spreads * sizeof(FlaggedCut)) / 8);
}

// Whether all ranks spread the same calls, of which this is the `first`. Has a barrier.
DEVICE bool agree_to_spread(Votes& votes, const FlaggedLaunch& launch, const Lane& lane, FlaggedCall first) {
  Offer offer = {lane.calls, (u32)launch.offer, block_index()};
  bool minds_link = thread_index() < launch.rank.link_count;
  if (minds_link) {
    make_offer(offer, lane.link);
    if (!hears_offer(caller_of(launch.rank, first, lane.calls), offer, lane.link, votes.offer_has_failed)) votes.has_declined = 1;
  }
  block_barrier();
  if (offer.lane == 0 && thread_index() == 0 && !votes.offer_has_failed) give_verdict(launch.rank.state, offer, !votes.has_declined);
  return !votes.has_declined;
}

DEVICE void run_flagged_group(Votes& votes, const Arguments& arguments) {
  const FlaggedLaunch launch = leading<FlaggedLaunch>(arguments);
  u64 abort = thread_index() == 0 ? abort_of(launch.replay) : 0;
  u32 own_tasks = launch.offer ? argument_at<u64>(arguments, task_at(launch.tasks) + block_index() / 4) >> block_index() % 4 * 16 : 0;
  u32 first = own_tasks & 0xff, end = own_tasks >> 8 & 0xff;
  Lane lane = open_lane(votes, launch, true, abort);
  bool spreads = lane.is_open && launch.offer && agree_to_spread(votes, launch, lane, call_of(arguments, 0));
  if (votes.offer_has_failed) lane.is_open = false;
  if (!spreads) first = 0, end = lane.is_open ? launch.tasks : 0;

  u32 bursts = 0;
  bool ok = true;
  ROLLED for (u32 index = first; index < end; index++) {
    FlaggedCall call = call_of(arguments, index);
    FlaggedCut cut = cut_of(arguments, index, spreads);
    u32 share = block_index() - cut.first_lane;
    if (share >= cut.lanes) continue;
    // A call's header says that all threads have left the call before.
    if (bursts > 0) {
      if (!ok) votes.call_has_failed = 1;
      block_barrier();
      if (votes.call_has_failed) break;
    }
    Caller caller = caller_of(launch.rank, call, lane.calls + index);
    ok = run_burst({launch.rank, call, cut, lane.links, share, launch.threads, caller, (u32)lane.flagged + bursts++}, true, spreads, lane.link);
  }
  close_lane(launch, lane, bursts);
}
