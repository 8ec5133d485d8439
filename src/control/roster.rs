//! The root's bookkeeping: who has checked in, and what each is told. It does no I/O.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::group::Card;
use super::handshake::Nonce;
use super::report;
use crate::call::MAX_RANKS;
use crate::error::{Error, Result, error};

/// A rank's request for the table, which it repeats until it is answered.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Claim {
    pub rank: usize,
    pub ranks: usize,
    /// Random: tells a repeated claim from a rival's.
    pub token: u64,
    /// What is left of the rank's deadline.
    pub patience: Duration,
    /// Or why the rank withdraws.
    pub card: Result<Card>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Answer {
    Table(Arc<Table>),
    Failure(Error),
    /// Ask again in a while.
    Retry,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Table {
    /// Tells apart the communicators that one fixed address serves.
    pub session: Nonce,
    pub cards: Vec<Card>,
}

pub(super) struct Roster {
    session: Nonce,
    /// Whether the same id will serve another communicator after this one.
    reusable: bool,
    /// The first claim's rank, and its count of ranks.
    first: Option<(usize, usize)>,
    seats: BTreeMap<usize, (u64, Card)>,
    outcome: Option<Result<Arc<Table>>>,
    /// The tokens of the claims that the outcome is for.
    tokens: HashSet<u64>,
    /// The ranks that have been told the outcome.
    told: HashSet<usize>,
    /// How many ranks should be told.
    audience: usize,
}

impl Roster {
    pub fn new(session: Nonce, reusable: bool) -> Self {
        Self {
            session,
            reusable,
            first: None,
            seats: BTreeMap::new(),
            outcome: None,
            tokens: HashSet::new(),
            told: HashSet::new(),
            audience: 0,
        }
    }

    pub fn enter(&mut self, claim: &Claim) {
        if self.outcome.is_none() {
            self.audience = self.audience.max(claim.ranks.min(MAX_RANKS));
            self.tokens.insert(claim.token);
            self.outcome = self.seat(claim).transpose();
        }
    }

    /// What to tell `claim`, once there is an outcome.
    pub fn answer(&mut self, claim: &Claim) -> Option<Answer> {
        let outcome = self.outcome.clone()?;
        let is_known = self.tokens.contains(&claim.token);
        let is_next = self.reusable && !is_known && (outcome.is_ok() || self.told.contains(&claim.rank));
        Some(match outcome {
            Err(_) if is_next && claim.rank == 0 => {
                // Rank 0 needs the address for the next root, so the rest cannot be waited for.
                self.audience = 0;
                Answer::Retry
            }
            _ if is_next => Answer::Retry,
            Ok(_) if !is_known => Answer::Failure(error!(
                InvalidUsage,
                "rank {} of {} came after all {} ranks had joined: a rank is claimed twice, or the id is \
                 used twice",
                claim.rank,
                claim.ranks,
                self.seats.len()
            )),
            outcome => {
                self.tokens.insert(claim.token);
                self.told.insert(claim.rank);
                outcome.map_or_else(Answer::Failure, Answer::Table)
            }
        })
    }

    /// Settles on a failure, unless there is an outcome already.
    pub fn fail(&mut self, error: Error) {
        self.outcome.get_or_insert(Err(error));
    }

    /// A rank's deadline has passed.
    pub fn expire(&mut self) {
        let absent: Vec<_> = (0..self.audience).filter(|rank| !self.seats.contains_key(rank)).collect();
        self.fail(error!(
            Timeout,
            "{} did not join before the deadline for start-up (CONVOKE_TIMEOUT); {} of {} ranks did",
            report::culprits(&absent),
            self.seats.len(),
            self.audience
        ));
    }

    /// The lowest rank that has checked in from `process`.
    pub fn rank_in(&self, process: u64) -> Option<usize> {
        self.seats.iter().find(|(_, (_, card))| card.process == process).map(|(&rank, _)| rank)
    }

    pub fn is_begun(&self) -> bool {
        self.first.is_some()
    }

    pub fn is_settled(&self) -> bool {
        self.outcome.is_some()
    }

    /// Whether everyone has been told.
    pub fn is_done(&self) -> bool {
        self.is_settled() && self.told.len() >= self.audience
    }

    /// Returns the table if this claim completes it.
    fn seat(&mut self, claim: &Claim) -> Result<Option<Arc<Table>>> {
        let Claim { rank, ranks, token, .. } = *claim;
        let (first, expected) = *self.first.get_or_insert((rank, ranks));
        let card = claim.card.clone()?;
        if ranks != expected {
            return Err(error!(
                InvalidUsage,
                "rank {rank} expects {ranks} ranks, but rank {first} expects {expected}"
            ));
        }
        super::health::check_rank(rank, ranks)?;
        let (holder, theirs) = self.seats.entry(rank).or_insert_with(|| (token, card.clone()));
        if *holder != token {
            return Err(error!(InvalidUsage, "rank {rank} is claimed twice: by {theirs}, and by {card}"));
        }
        let cards = || self.seats.values().map(|(_, card)| card.clone()).collect();
        Ok((self.seats.len() == ranks).then(|| Arc::new(Table { session: self.session, cards: cards() })))
    }
}
