//! Finds who is behind a stall, by asking every rank what it is doing.
//!
//! The question is flooded, and answers go back the way it came. Many ranks notice a stall together, so
//! none asks while another's question is fresh, and of questions that cross, the lowest rank's goes on.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::{Action, Judge};
use crate::control::message::{News, State};
use crate::control::report::Stall;
use crate::error::error;

/// The age at which a wait is worth a warning.
const WARNING: Duration = Duration::from_secs(60);

/// How long after a caller's deadline the question is asked. A very short wait needs that to show in the answers.
const SETTLE: Duration = Duration::from_millis(100);

/// How long ranks have to answer.
const ANSWERS: Duration = Duration::from_millis(500);

/// How long a roll call keeps others from starting: time for its verdict to get round.
const FRESH: Duration = Duration::from_secs(1);

pub(super) struct RollCall {
    caller: usize,
    since: Instant,
    role: Role,
}

enum Role {
    /// Answers go to this neighbour, one for each rank: a question that a stopped process passes on late
    /// can make the way back a circle.
    Relay(usize, BTreeSet<usize>),
    /// The answers to our own question so far.
    Caller(BTreeMap<usize, State>),
    Concluded,
}

impl Judge {
    /// Starts a roll call if one is due, and concludes our own when its time is up.
    pub(super) fn watch_stall(&mut self, now: Instant) {
        if self.roll_call.as_ref().is_some_and(|roll_call| now - roll_call.since >= ANSWERS) {
            self.conclude();
        }
        let due = self.overdue
            || self.missed_timeout().is_some()
            || self.expired.is_some_and(|(since, _)| now - since >= SETTLE)
            || self.waits.any_unreported_older_than(WARNING);
        if due && self.is_judging() && self.fresh_caller(now).is_none() {
            let caller = self.group.rank;
            self.roll_call = Some(RollCall { caller, since: now, role: Role::Caller(BTreeMap::new()) });
            self.flood(None, &News::RollCall(caller));
            self.hear_present(caller, caller, self.state.clone());
        }
    }

    pub(super) fn hear_roll_call(&mut self, now: Instant, from: usize, caller: usize) {
        if caller == self.group.rank || self.fresh_caller(now).is_some_and(|current| current <= caller) {
            return;
        }
        self.roll_call = Some(RollCall { caller, since: now, role: Role::Relay(from, BTreeSet::new()) });
        self.waits.mark_reported();
        self.flood(Some(from), &News::RollCall(caller));
        self.hear_present(caller, self.group.rank, self.state.clone());
    }

    pub(super) fn hear_present(&mut self, caller: usize, rank: usize, state: State) {
        match self.roll_call.as_mut().filter(|roll_call| roll_call.caller == caller).map(|it| &mut it.role) {
            Some(Role::Relay(back, relayed)) => {
                if relayed.insert(rank) {
                    self.actions.push_back(Action::Send(*back, News::Present { caller, rank, state }));
                }
            }
            Some(Role::Caller(answers)) => {
                answers.insert(rank, state);
                let ranks = self.group.peers.len();
                let heard_of = |rank| answers.contains_key(&rank) || self.gone.contains_key(&rank);
                if answers.len() + self.gone.len() >= ranks && (0..ranks).all(heard_of) {
                    self.conclude();
                }
            }
            Some(Role::Concluded) | None => {}
        }
    }

    fn conclude(&mut self) {
        let Some(RollCall { role, .. }) = &mut self.roll_call else { return };
        let Role::Caller(answers) = role else { return };
        let answers = std::mem::take(answers);
        *role = Role::Concluded;
        let stall = Stall {
            group: &self.group,
            answers: &answers,
            fate: &|rank| self.gone.get(&rank).map(|it| it.0),
        };
        if self.overdue {
            self.fail(error!(
                Timeout,
                "{}",
                stall.describe("by the deadline for start-up (CONVOKE_TIMEOUT)")
            ));
        } else if let Some((_, timeout)) = self.expired {
            let when = format!("after {} s", timeout.as_secs_f64());
            self.fail(error!(Timeout, "a timeout has passed: {}", stall.describe(&when)));
        } else if let Some(timeout) = self.missed_timeout() {
            let when = format!("after {} s (CONVOKE_TIMEOUT)", timeout.as_secs_f64());
            self.fail(error!(Timeout, "{}", stall.describe(&when)));
        } else if self.waits.any_unreported_older_than(WARNING) {
            let when = format!("after {} s; still waiting", WARNING.as_secs());
            self.actions.push_back(Action::Warn(stall.describe(&when)));
            self.waits.mark_reported();
        }
    }

    /// The communicator's own timeout, if it applies and a wait has lasted that long.
    fn missed_timeout(&self) -> Option<Duration> {
        self.timeout.filter(|&timeout| !self.policy.caller_waits && self.waits.any_older_than(timeout))
    }

    fn fresh_caller(&self, now: Instant) -> Option<usize> {
        self.roll_call
            .as_ref()
            .filter(|roll_call| now - roll_call.since < FRESH)
            .map(|roll_call| roll_call.caller)
    }
}
