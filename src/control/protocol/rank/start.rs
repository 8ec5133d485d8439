//! Start-up, which succeeds on all ranks or on none.
//!
//! It ends with two barriers. A rank that is through the first knows that all are ready, and one that is through the
//! second knows that all know. A rank that hears of a cause of failure stays where it is. So a verdict can always
//! tell, from the phases of any ranks that remain, an outcome that fits what others have already returned.

use std::collections::BTreeMap;

use super::Rank;
use crate::control::protocol::events::Notice;
use crate::control::protocol::group::{Group, Handle, ProcessId};
use crate::control::protocol::message::{Barrier, Departure, Fate, Message, Origin, Phase, Verdict};
use crate::control::protocol::report;
use crate::control::protocol::timers::{ANSWER, Time};
use crate::error::Error;

/// The root of the barriers' tree.
const ROOT: usize = 0;

pub(super) struct Start {
    pub phase: Phase,
    /// When the phase began.
    pub since: Time,
    unlinked: Vec<usize>,
    /// For each barrier, the children that have not arrived.
    missing: [Vec<usize>; 2],
    /// Whether the parent has been told that this subtree is at the current barrier.
    has_reported: bool,
    /// Why neighbours could not be dialled.
    refusals: BTreeMap<usize, String>,
}

impl Start {
    pub fn new(now: Time, group: &Group) -> Self {
        let children = Vec::from_iter(group.table.children(ROOT, group.rank));
        Self {
            phase: Phase::Linking,
            since: now,
            unlinked: group.neighbours(),
            missing: [children.clone(), children],
            has_reported: false,
            refusals: BTreeMap::new(),
        }
    }

    pub fn note_link(&mut self, peer: usize) {
        self.unlinked.retain(|&other| other != peer);
    }

    pub fn note_refusal(&mut self, peer: usize, why: &str) {
        if self.unlinked.contains(&peer) {
            self.refusals.insert(peer, why.into());
        }
    }

    fn barrier(&self) -> Option<Barrier> {
        match self.phase {
            Phase::Ready => Some(Barrier::Ready),
            Phase::Prepared => Some(Barrier::Prepared),
            _ => None,
        }
    }
}

impl Rank {
    /// The parent, for as long as its fate matters: a rank that never comes is missed by a neighbour that is linking.
    pub fn parent(&self) -> Option<Handle> {
        self.lineage
            .as_ref()
            .filter(|_| self.start.phase == Phase::Linking && self.is_healthy())
            .map(|it| it.parent)
    }

    /// The reason, if `parent` has one, why this communicator cannot start.
    ///
    /// Its own links would not always show one. Survivors that heard of different losses first make different
    /// communicators, in which they never meet, and each may have no link to the lost rank that it has kept.
    pub fn inherited(&self, parent: &Self) -> Option<Error> {
        let lineage = self.lineage.as_ref()?;
        let loss = || {
            // Members keep the parent until they know the outcome, which needs this rank to be ready.
            let out = parent.membership.gone.iter().filter(|(_, gone)| gone.absence.is_final);
            let kept = out.filter_map(|(old, gone)| {
                Some((lineage.members.iter().position(|member| member == old)?, gone.absence.fate))
            });
            let (rank, fate) = kept.min_by_key(|(_, fate)| fate.is_departure())?;
            Some(report::loss(&self.group, rank, fate, None))
        };
        // The parent's numbers mean nothing here, so its error loses the rank that it has lost.
        let end = parent.end().filter(|_| lineage.is_bound);
        end.map(|error| Error::new(error.kind(), format!("in the old communicator, {error}"))).or_else(loss)
    }

    /// The parent, and the rank of it that the verdict on this shrink names as lost.
    pub fn blame(&self) -> Option<(Handle, usize)> {
        let lineage = self.lineage.as_ref().filter(|it| !it.is_bound && self.start.phase < Phase::Started)?;
        Some((lineage.parent, *lineage.members.get(self.verdict.as_ref()?.cause.error.lost_rank()?)?))
    }

    pub fn note_blame(&mut self, rank: usize) {
        self.blamed.entry(rank).or_insert(false);
    }

    pub fn note_shrink(&mut self, members: &[usize]) {
        let lost = self.verdict.as_ref().and_then(|verdict| verdict.cause.error.lost_rank());
        lost.into_iter().for_each(|rank| self.note_blame(rank));
        self.blamed.iter_mut().for_each(|(rank, is_left_out)| *is_left_out = !members.contains(rank));
    }

    /// Whether this rank has shrunk `rank` away as lost. After a split network has healed, that one may still call.
    pub fn has_left_out(&self, rank: usize) -> bool {
        self.blamed.get(&rank) == Some(&true)
    }

    /// What to tell ranks that come later, if this one closes without having started.
    pub fn failed_start(&self) -> Option<Result<Verdict, Departure>> {
        let end = || self.verdict.clone().ok_or(self.left.unwrap_or(Departure::Destroyed));
        (self.start.phase < Phase::Started).then(end)
    }

    /// This process cannot dial `process`. That is worth a failure only where start-up needs the link.
    pub fn cannot_dial(&mut self, process: ProcessId, error: &Error) {
        if self.start.unlinked.iter().any(|&peer| self.group.table.peers[peer].process == process) {
            self.fail(error.clone());
        }
    }

    pub(super) fn origin_of(&self, peer: usize) -> Option<Origin> {
        let origin = match &self.lineage {
            Some(it) => Origin::Parent {
                comm: it.comm,
                rank: it.members[peer],
                caller: it.members[self.group.rank],
                is_bound: it.is_bound,
            },
            None => Origin::Join(self.group.table.peers[peer].handle),
        };
        (self.start.phase < Phase::Started).then_some(origin)
    }

    pub(super) fn get_ready(&mut self) {
        if self.start.phase == Phase::Linked && self.is_healthy() {
            self.enter(Phase::Ready);
        }
    }

    pub(super) fn arrived(&mut self, child: usize, barrier: Barrier) {
        self.start.missing[barrier as usize].retain(|&other| other != child);
    }

    pub(super) fn release(&mut self, barrier: Barrier) {
        if self.start.barrier() == Some(barrier) && self.is_healthy() {
            for child in self.group.table.clone().children(ROOT, self.group.rank) {
                self.send(child, Message::Released(barrier));
            }
            self.enter(if barrier == Barrier::Ready { Phase::Prepared } else { Phase::Started });
        }
    }

    /// The ranks for which start-up itself waits.
    pub(super) fn awaited_in_start(&self) -> Vec<usize> {
        match self.start.barrier() {
            Some(_) if self.start.has_reported => {
                Vec::from_iter(self.group.table.parent(ROOT, self.group.rank))
            }
            Some(barrier) => self.start.missing[barrier as usize].clone(),
            None => self.start.unlinked.clone(),
        }
    }

    pub(super) fn advance_start(&mut self) {
        if self.start.phase == Phase::Started || !self.is_healthy() {
            return;
        }
        if self.start.phase == Phase::Linking && self.start.unlinked.is_empty() {
            self.enter(Phase::Linked);
        }
        while let Some(barrier) = self.start.barrier() {
            if self.start.has_reported || !self.start.missing[barrier as usize].is_empty() {
                break;
            }
            self.start.has_reported = true;
            match self.group.table.parent(ROOT, self.group.rank) {
                Some(parent) => self.send(parent, Message::Arrived(barrier)),
                None => self.release(barrier),
            }
        }
        if !self.membership.gone.is_empty()
            && let Some(error) = self.awaited_in_start().into_iter().find_map(|peer| self.miss(peer))
        {
            self.fail(error);
        }
    }

    pub(super) fn enter(&mut self, phase: Phase) {
        (self.start.phase, self.start.since, self.start.has_reported) = (phase, self.now, false);
        match phase {
            Phase::Linked => self.notify(Notice::Linked),
            Phase::Started => self.notify(Notice::Started),
            _ => {}
        }
    }

    /// The error, if start-up would wait for `peer` in vain.
    fn miss(&self, peer: usize) -> Option<Error> {
        let gone = self.membership.gone.get(&peer).filter(|gone| gone.is_drained)?;
        match (gone.absence.fate, self.start.refusals.get(&peer)) {
            // It may have ended for a cause that is on its way.
            (Fate::Ended, _) if self.now - gone.since < ANSWER => None,
            (Fate::Ended | Fate::Unreachable, Some(why)) => Some(report::unreached(&self.group, peer, why)),
            (fate, _) => Some(report::loss(&self.group, peer, fate, None)),
        }
    }
}
