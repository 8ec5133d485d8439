//! Decides when a communicator has failed, and whose fault it is.
//!
//! A judge is told the time, the news from its neighbours and what its rank waits for, and answers with
//! [`Action`]s. It does no I/O and reads no clock, so whole jobs can be tested on virtual time.

mod roll_call;
#[cfg(test)]
mod tests;
mod waits;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::roll_call::RollCall;
use self::waits::Waits;
use super::group::Group;
use super::message::{Departure, Fate, News, State};
use super::policy::{Policy, Waiters};
use super::report;
use crate::call::{Call, Collective, Descriptor};
use crate::error::{Error, error};
use crate::status::Wait;

/// The time between ticks, and that while a verdict is near.
const CALM: Duration = Duration::from_millis(50);
const ALERT: Duration = Duration::from_millis(4);

/// How long after a death the calls that the dead rank completed may still finish.
const GRACE: Duration = Duration::from_millis(40);

/// How long departures are collected before they are passed on, as all ranks tend to leave at once.
const BATCH: Duration = Duration::from_millis(10);

/// How long data from another host may trail its sender's goodbye.
const IN_FLIGHT: Duration = Duration::from_secs(2);

/// How long news may take to explain a data connection's end.
const EXPLANATION: Duration = Duration::from_millis(500);

/// How long an exiting process may take to let go of its peers' buffers, or to end.
const EXIT: Duration = Duration::from_secs(3);

/// The age at which a wait has its call compared with those of other ranks.
const COMPARE: Duration = Duration::from_millis(200);

/// How long another rank's call is remembered: too briefly for sequence numbers to wrap.
const MEMORY: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq)]
pub(super) enum Action {
    Send(usize, News),
    /// Fail this rank. The others are told by a `Send`.
    Fail(Error),
    /// Stop waiting for peers to let go of buffers: one of them never will.
    Abandon,
    /// This rank has left, and all its parcels are here. Waiting for more is this error.
    Drained(usize, Error),
    /// This rank is gone, in whichever way.
    Record(usize, Fate),
    /// Find out whether this rank, of which news may no longer get through, is still there.
    Search(usize),
    Warn(String),
}

/// What a data connection that has ended was to its rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// An open call cannot end without it.
    Certain,
    /// It may have been idle, while another still brings the peer's last data.
    Unknown,
}

pub(super) struct Judge {
    group: Arc<Group>,
    timeout: Option<Duration>,
    policy: Policy,
    waiters: Waiters,
    actions: VecDeque<Action>,
    failed: bool,
    left: bool,
    /// The ranks that are gone, and when that was heard.
    gone: BTreeMap<usize, (Fate, Instant)>,
    /// Those that the neighbours have not been told of, in the order heard.
    untold: Vec<(usize, Fate)>,
    /// The first rank that went without a goodbye, unless the policy takes that for a departure.
    dead: Option<usize>,
    /// From when a failed rank should abandon its call.
    abandon: Option<Instant>,
    /// The peers with which a data connection has ended: when, why, and whether it was needed.
    severed: BTreeMap<usize, (Instant, String, Need)>,
    /// When ranks were last searched for.
    searched: Option<Instant>,
    waits: Waits,
    /// Calls in which ranks have waited long, by sequence number.
    calls: BTreeMap<u32, (usize, Descriptor, Instant)>,
    /// As of the last tick.
    state: State,
    /// A start-up wait has reached its deadline.
    overdue: bool,
    /// When a caller's own deadline passed, and its length.
    expired: Option<(Instant, Duration)>,
    roll_call: Option<RollCall>,
}

impl Judge {
    pub fn new(group: Arc<Group>, timeout: Option<Duration>) -> Self {
        Self {
            group,
            timeout,
            policy: Policy::default(),
            waiters: Waiters::default(),
            actions: VecDeque::new(),
            failed: false,
            left: false,
            gone: BTreeMap::new(),
            untold: Vec::new(),
            dead: None,
            abandon: None,
            severed: BTreeMap::new(),
            searched: None,
            waits: Waits::default(),
            calls: BTreeMap::new(),
            state: State::default(),
            overdue: false,
            expired: None,
            roll_call: None,
        }
    }

    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// How soon the next tick is wanted.
    pub fn period(&self) -> Duration {
        let suspect =
            || self.dead.is_some() || self.waits.live().any(|(peer, _)| self.gone.contains_key(&peer));
        if !self.untold.is_empty() || self.is_judging() && suspect() { ALERT } else { CALM }
    }

    /// Takes a reading of the executor's `waits`, and of the ranks for which `starting` threads wait.
    pub fn tick(
        &mut self,
        now: Instant,
        waits: impl Iterator<Item = (usize, Wait)>,
        starting: Vec<usize>,
        last_call: Option<Descriptor>,
    ) {
        let (all_count, alone) = (!self.policy.caller_waits, self.gone.len() + 1 == self.group.peers.len());
        let counts = |(peer, wait): &(usize, Wait)| all_count || self.waiters.need(*peer, wait.call, alone);
        self.waits.update(now, waits.filter(counts));
        // A thread that waits for a start-up step is not in its last call.
        let last_call = last_call.filter(|_| starting.is_empty());
        let call = self.waits.live().next().map(|(_, wait)| wait.call).or(last_call);
        self.state =
            State { awaited: self.waits.live().map(|(peer, _)| peer).chain(starting).collect(), call };
        self.calls.retain(|_, (.., heard)| now - *heard < MEMORY);
        if self.untold.first().is_some_and(|(rank, _)| now - self.gone[rank].1 >= BATCH) {
            self.tell_gone();
        }
        if let Some(error) = self.is_judging().then(|| self.loss(now)).flatten() {
            self.fail(error);
        }
        if self.is_judging() {
            for call in self.waits.newly_older_than(COMPARE) {
                self.compare(now, None, self.group.rank, call);
            }
            self.watch_stall(now);
            self.search(now);
        }
        self.consider_abandoning(now);
    }

    /// Takes in `news` from the neighbour `from`.
    pub fn hear(&mut self, now: Instant, from: usize, news: News) {
        let ranks = self.group.peers.len();
        match news {
            News::Failed(error) => self.adopt(Some(from), error),
            News::Gone(fates) => {
                fates.into_iter().for_each(|(rank, fate)| self.hear_gone(now, from, rank, fate))
            }
            News::Waiting(rank, call) if rank < ranks => self.compare(now, Some(from), rank, call),
            News::RollCall(caller) if caller < ranks => self.hear_roll_call(now, from, caller),
            News::Present { caller, rank, state } if rank < ranks => self.hear_present(caller, rank, state),
            _ => {}
        }
        self.consider_abandoning(now);
    }

    /// Fails the communicator, unless this rank is no longer part of it.
    pub fn fail(&mut self, error: Error) {
        if !self.left {
            self.adopt(None, error);
        }
    }

    pub fn leave(&mut self, how: Departure) {
        if !std::mem::replace(&mut self.left, true) {
            self.untold.push((self.group.rank, Fate::Left(how)));
        }
        self.tell_gone();
    }

    pub fn severed(&mut self, now: Instant, peer: usize, cause: String, need: Need) {
        if peer < self.group.peers.len() && !self.severed.contains_key(&peer) {
            self.severed.insert(peer, (now, cause, need));
            self.waits.doubt(peer);
        }
    }

    pub fn overdue(&mut self) {
        self.overdue = true;
    }

    pub fn expire(&mut self, now: Instant, timeout: Duration) {
        self.expired.get_or_insert((now, timeout));
    }

    pub fn set_policy(&mut self, policy: Policy) {
        self.policy = policy;
    }

    pub fn note_waiter(&mut self, peer: Option<usize>, begins: bool) {
        self.waiters.change(peer, begins);
    }

    fn is_judging(&self) -> bool {
        !self.failed && !self.left
    }

    fn adopt(&mut self, from: Option<usize>, error: Error) {
        if !std::mem::replace(&mut self.failed, true) {
            self.flood(from, &News::Failed(error.clone()));
            self.actions.push_back(Action::Fail(error));
        }
    }

    fn hear_gone(&mut self, now: Instant, from: usize, rank: usize, fate: Fate) {
        if rank >= self.group.peers.len() || rank == self.group.rank {
            return;
        }
        let is_new = !self.gone.contains_key(&rank);
        let abandon = match fate {
            Fate::Left(Departure::Exited) => Some(now + EXIT),
            Fate::Left(_) => None,
            // The link of a rank that has said goodbye ends with its kernels, or shortly before its process.
            Fate::Died | Fate::Unreachable => Some(if is_new { now } else { now + EXIT }),
        };
        if self.group.is_near(rank) && !self.group.peers[rank].same_process {
            self.abandon = self.abandon.into_iter().chain(abandon).min();
        }
        let fate = self.gone.get(&rank).map_or(fate, |&(first, _)| first);
        let has_departed = matches!(fate, Fate::Left(_)) || fate == Fate::Died && self.policy.defers_deaths;
        // A neighbour's parcels may trail the news that others pass on, but not its own goodbye.
        if has_departed && (from == rank || is_new && !self.group.is_neighbour(rank)) {
            self.actions.push_back(Action::Drained(rank, report::loss(&self.group, rank, fate, None)));
        }
        if !is_new {
            return;
        }
        self.gone.insert(rank, (fate, now));
        self.actions.push_back(Action::Record(rank, fate));
        self.untold.push((rank, fate));
        self.waits.doubt(rank);
        if !has_departed {
            self.dead.get_or_insert(rank);
        }
        if !matches!(fate, Fate::Left(_)) {
            self.tell_gone();
        }
    }

    fn tell_gone(&mut self) {
        if !self.untold.is_empty() {
            let news = News::Gone(std::mem::take(&mut self.untold));
            self.flood(None, &news);
        }
    }

    /// The error, if a rank that is gone or cut off is missed.
    fn loss(&self, now: Instant) -> Option<Error> {
        if let Some(rank) = self.dead {
            let (fate, heard) = self.gone[&rank];
            let missed = now - heard >= GRACE || self.waits.stuck().any(|(peer, _)| peer == rank);
            return missed.then(|| report::loss(&self.group, rank, fate, None));
        }
        for (peer, wait) in self.waits.stuck() {
            let Some(&(fate, heard)) = self.gone.get(&peer) else { continue };
            let waited = wait.age().min(now - heard);
            let is_cut_off = matches!(self.severed.get(&peer), Some((.., Need::Certain)));
            if self.group.is_near(peer) || is_cut_off || waited >= IN_FLIGHT {
                return Some(report::loss(&self.group, peer, fate, Some(wait.call)));
            }
        }
        // Once ranks have begun to leave, there may be nobody left to pass a goodbye on.
        let matters = |peer| self.gone.is_empty() || self.waits.stuck().any(|(awaited, _)| awaited == peer);
        let unexplained = |peer, since| now - since >= EXPLANATION && !self.gone.contains_key(&peer);
        let (&peer, (_, cause, _)) =
            self.severed.iter().find(|&(&peer, &(since, ..))| unexplained(peer, since) && matters(peer))?;
        Some(error!(
            Remote,
            "rank {} lost the connection to {}: {cause}",
            self.group.rank,
            self.group.name(peer)
        ))
    }

    /// Ranks that leave take their links along, and may have been the only way for news of a rank that is awaited.
    fn search(&mut self, now: Instant) {
        if self.gone.is_empty() || self.searched.is_some_and(|last| now - last < IN_FLIGHT) {
            return;
        }
        for (peer, wait) in self.waits.stuck() {
            if wait.age() >= IN_FLIGHT && !self.group.is_neighbour(peer) && !self.gone.contains_key(&peer) {
                self.actions.push_back(Action::Search(peer));
                self.searched = Some(now);
            }
        }
    }

    fn consider_abandoning(&mut self, now: Instant) {
        if !self.is_judging() && self.abandon.take_if(|from| *from <= now).is_some() {
            self.actions.push_back(Action::Abandon);
        }
    }

    /// Compares the call in which `rank` waits with others of its sequence number, and passes it on.
    fn compare(&mut self, now: Instant, from: Option<usize>, rank: usize, call: Descriptor) {
        let Some(number) = sequence(call) else { return };
        let own = self.waits.announced().find(|&own| sequence(own) == Some(number));
        let heard = self.calls.get(&number).map(|&(rank, call, _)| (rank, call));
        let mut known = own.map(|own| (self.group.rank, own)).into_iter().chain(heard);
        if let Some(other) = known.find(|&(_, other)| other != call) {
            self.adopt(None, report::mismatch(Some(&self.group), other, (rank, call)));
        } else if heard.is_none() {
            self.calls.insert(number, (rank, call, now));
            self.flood(from, &News::Waiting(rank, call));
        }
    }

    /// Sends `news` to every neighbour but the one it came `from`.
    fn flood(&mut self, from: Option<usize>, news: &News) {
        let others = self.group.neighbours.iter().filter(|&&peer| Some(peer) != from);
        self.actions.extend(others.map(|&peer| Action::Send(peer, news.clone())));
    }
}

/// The place of a collective in the sequence. Sends and receives have none.
fn sequence(call: Descriptor) -> Option<u32> {
    Call::from_descriptor(call)
        .filter(|(_, call)| call.collective != Collective::Transfer)
        .map(|(number, _)| number)
}
