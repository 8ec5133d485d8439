//! Who talks to whom, and whether every wait ends. Looks at messages, never at steps.
//!
//! FIFOs have one writer and one reader, and rounds never choose between them. So running a round never
//! stops another from running, and one order of rounds that finishes shows that all orders do.

use std::collections::VecDeque;

use super::{Case, Flaw, Verdict, require};
use crate::schedule::{Place, Round, Schedule, Wire};

/// The rounds of one slice, each with its rank, in an order in which they can run.
pub(super) type Order<'a> = Vec<(usize, &'a Round)>;

/// One value for each direction of each link.
pub(super) struct Links<'a, T> {
    peers: &'a [Vec<usize>],
    by_sender: Vec<Vec<T>>,
}

impl<'a, T: Clone + Default> Links<'a, T> {
    pub fn new(case: &Case<'a>) -> Self {
        let by_sender = case.peers.iter().map(|peers| vec![T::default(); peers.len()]).collect();
        Self { peers: case.peers, by_sender }
    }

    pub fn get(&mut self, from: usize, to: usize) -> &mut T {
        &mut self.by_sender[from][self.peers[from].binary_search(&to).expect("links are checked first")]
    }
}

/// Checks that rounds use only links that exist, and that those links are paired and join all ranks.
pub(super) fn check_links(case: &Case) -> Verdict {
    let linked = |a: usize, b| case.peers[a].binary_search(&b).is_ok();
    let mut heard_by = Vec::new();
    case.each_rank(|rank| {
        let rounds = &case.schedules[rank].rounds;
        for listed in rounds.iter().flat_map(|round| [&round.receives, &round.sends]) {
            require(listed.iter().all(|&peer| linked(rank, peer) && linked(peer, rank)), Flaw::Peer)?;
            require(distinct(listed.iter()).len() == listed.len(), Flaw::Peer)?;
        }
        let heard = distinct(rounds.iter().flat_map(|round| &round.receives));
        let mut told = rounds.iter().flat_map(|round| &round.sends);
        require(told.all(|peer| heard.binary_search(peer).is_ok()), Flaw::Unpaired)?;
        heard_by.push(heard);
        Ok(())
    })?;

    let (mut reached, mut frontier) = (vec![false; case.ranks()], vec![0]);
    while let Some(rank) = frontier.pop() {
        if !std::mem::replace(&mut reached[rank], true) {
            frontier.extend(&heard_by[rank]);
        }
    }
    case.each_rank(|rank| require(reached[rank], Flaw::Disconnected))
}

fn distinct<'a>(ranks: impl Iterator<Item = &'a usize>) -> Vec<usize> {
    let mut ranks: Vec<_> = ranks.copied().collect();
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}

/// On the mapped wire, each rank has one round, and it meets all others before and after.
pub(super) fn between_barriers<'a>(case: &Case<'a>) -> Result<Order<'a>, (Flaw, usize)> {
    let meets_all = |round: &Round| [&round.receives, &round.sends].map(Vec::len) == [case.ranks() - 1; 2];
    let only_round = |(rank, schedule): (usize, &'a Schedule)| match &schedule.rounds[..] {
        [round] if meets_all(round) => Ok((rank, round)),
        _ => Err((Flaw::Wire, rank)),
    };
    case.schedules.iter().enumerate().map(only_round).collect()
}

/// Runs consecutive slices, letting each rank get as far ahead as the FIFOs allow.
///
/// Every message must be taken in the slice and in the order in which it was sent. So what the steps of the first
/// slice compute stands for all.
pub(super) fn run<'a>(case: &Case<'a>) -> Result<Order<'a>, (Flaw, usize)> {
    // Enough to fill a pipeline, and for a fast rank's slice to meet a slow rank's previous one.
    let delays = case.schedules.iter().flat_map(|schedule| &schedule.rounds).map(|round| round.delay);
    let slices = 2 + 2 * delays.max().unwrap_or(0);
    let mut left: Vec<_> = case.schedules.iter().map(|schedule| timeline(schedule, slices)).collect();
    let mut queued = Links::<VecDeque<usize>>::new(case);
    let (mut order, mut stray) = (Order::new(), None);
    let mut awake: VecDeque<_> = (0..case.ranks()).collect();
    let mut is_awake = vec![true; case.ranks()];

    while let Some(rank) = awake.pop_front() {
        is_awake[rank] = false;
        while let Some(&(slice, round)) = left[rank].front() {
            // A round frees the slots that it reads only when it ends.
            if round.receives.iter().any(|&peer| queued.get(peer, rank).is_empty())
                || round.sends.iter().any(|&peer| queued.get(rank, peer).len() == case.depth)
            {
                break;
            }
            for &peer in &round.receives {
                stray = stray.or((queued.get(peer, rank).pop_front() != Some(slice)).then_some(peer));
            }
            round.sends.iter().for_each(|&peer| queued.get(rank, peer).push_back(slice));
            for &peer in round.receives.iter().chain(&round.sends) {
                if !std::mem::replace(&mut is_awake[peer], true) {
                    awake.push_back(peer);
                }
            }
            order.extend((slice == 0).then_some((rank, round)));
            left[rank].pop_front();
        }
    }

    case.each_rank(|rank| require(left[rank].is_empty(), Flaw::Deadlock))?;
    case.each_rank(|rank| {
        require(stray != Some(rank) && queued.by_sender[rank].iter().all(VecDeque::is_empty), Flaw::Leftover)
    })?;
    Ok(order)
}

/// A rank's rounds in the order in which it runs them, each with its slice.
fn timeline(schedule: &Schedule, slices: usize) -> VecDeque<(usize, &Round)> {
    let at = |lead: usize| {
        schedule.rounds.iter().filter_map(move |round| Some((lead.checked_sub(round.delay)?, round)))
    };
    (0..2 * slices).flat_map(at).filter(|&(slice, _)| slice < slices).collect()
}

/// Checks what overlapping slices and outboxes need: a slice keeps the order of its rounds and holds nothing in
/// scratch, and a slot of an outbox is free when all FIFOs have room.
pub(super) fn check_overlap(case: &Case) -> Verdict {
    case.each_rank(|rank| {
        let Schedule { layout, rounds } = &case.schedules[rank];
        let overlaps = rounds.iter().any(|round| round.delay > 0);
        require(
            rounds.is_sorted_by_key(|round| round.delay) && !(overlaps && layout.scratch > 0),
            Flaw::Race,
        )?;
        let has_outbox =
            rounds.iter().flat_map(|round| &round.steps).any(|step| step.targets.contains(&Place::Outbox));
        let in_lockstep = rounds.iter().all(|round| [0, case.ranks() - 1].contains(&round.sends.len()));
        require(!has_outbox || (in_lockstep && case.wire == Wire::Slots), Flaw::Wire)
    })
}

/// Checks that every rank ends with word, direct or passed on, that every other has come.
pub(super) fn check_barrier(case: &Case, order: &Order) -> Verdict {
    let mut known = vec![vec![0u64; case.ranks().div_ceil(64)]; case.ranks()];
    let mut in_flight = Links::<VecDeque<Vec<u64>>>::new(case);
    for &(rank, round) in order {
        known[rank][rank / 64] |= 1 << (rank % 64);
        for &peer in &round.receives {
            let news = in_flight.get(peer, rank).pop_front().unwrap_or_default();
            known[rank].iter_mut().zip(news).for_each(|(word, news)| *word |= news);
        }
        round.sends.iter().for_each(|&peer| in_flight.get(rank, peer).push_back(known[rank].clone()));
    }
    let count = |words: &[u64]| words.iter().map(|word| word.count_ones() as usize).sum::<usize>();
    case.each_rank(|rank| require(count(&known[rank]) == case.ranks(), Flaw::EarlyExit))
}
