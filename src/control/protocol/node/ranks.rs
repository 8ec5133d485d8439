//! A node's ranks: carries their messages, speaks for those that are not there, and ties children to parents.

use super::{Node, Start};
use crate::call::MAX_RANKS;
use crate::control::protocol::events::{Command, Derivation, Notice, Output};
use crate::control::protocol::group::{Group, Handle, ProcessId};
use crate::control::protocol::message::{Departure, Envelope, Message, News, Origin, Verdict};
use crate::control::protocol::rank::{Action, Lineage, Rank};

impl Node {
    pub(super) fn derive(&mut self, handle: Handle, derivation: Derivation) {
        let Derivation { parent, members, table, rank, timeout, is_bound } = derivation;
        // Only an exit closes a parent this early.
        let comm = self.ranks.get(&parent).map_or(0, |parent| parent.group.table.id);
        if let Some(parent) = self.ranks.get_mut(&parent).filter(|_| !is_bound) {
            parent.note_shrink(&members);
        }
        let lineage = Lineage { parent, comm, members, is_bound };
        self.open(handle, Rank::new(self.now, Group { table, rank }, Some(lineage), timeout));
        self.inherit(handle);
    }

    pub(super) fn open(&mut self, handle: Handle, rank: Rank) {
        let (comm, number) = (rank.group.table.id, rank.group.rank);
        let verdict = self.recall(Start::Rank(comm, number)).and_then(Result::ok);
        self.handles.insert((comm, number), handle);
        self.ranks.insert(handle, rank.into());
        self.with_rank(handle, |rank| rank.open(verdict));
    }

    pub(super) fn command(&mut self, handle: Handle, command: Command) {
        if let Some(join) = self.joins.get_mut(&handle) {
            return join.command(self.now, command, &mut self.outputs);
        }
        let closes = matches!(command, Command::Close(_));
        self.with_rank(handle, |rank| rank.command(command));
        if !closes {
            return;
        }
        if let Some(rank) = self.ranks.remove(&handle) {
            let (comm, number) = (rank.group.table.id, rank.group.rank);
            self.handles.remove(&(comm, number));
            rank.failed_start().into_iter().for_each(|end| self.remember(Start::Rank(comm, number), end));
        }
        self.outputs.push_back(Output::Notify(handle, Notice::Closed));
    }

    /// Calls off a start that the fate of its parent has made hopeless.
    pub(super) fn inherit(&mut self, handle: Handle) {
        let error = match (self.joins.get(&handle), self.ranks.get(&handle)) {
            (Some(join), _) => join.request.bound_to.and_then(|parent| self.ranks.get(&parent)?.first_loss()),
            (_, Some(child)) => child.parent().and_then(|parent| child.inherited(self.ranks.get(&parent)?)),
            _ => None,
        };
        if let Some(error) = error {
            self.joins.entry(handle).and_modify(|join| join.request.bound_to = None);
            self.command(handle, Command::Fail(error));
        }
    }

    pub(super) fn deliver(&mut self, sender: ProcessId, Envelope { comm, from, to, message }: Envelope) {
        if let Some(&handle) = self.handles.get(&(comm, to)) {
            return self.with_rank(handle, |rank| rank.hear(sender, from, message));
        }
        match message {
            Message::Hello(origin) => {
                for message in self.speak_for(Start::Rank(comm, to), origin) {
                    self.send(sender, Envelope { comm, from: to, to: from, message });
                }
            }
            // The sender may be gone by the time that the rank comes.
            Message::News(News::Verdict(verdict)) if !verdict.has_started => {
                self.remember(Start::Rank(comm, to), Ok(verdict));
            }
            _ => {}
        }
    }

    pub(super) fn deliver_locally(&mut self) {
        while let Some(envelope) = self.loopback.pop_front() {
            self.deliver(self.me.process, envelope);
        }
    }

    pub(super) fn with_each_rank(&mut self, step: impl Fn(&mut Rank)) {
        Vec::from_iter(self.ranks.keys().copied())
            .into_iter()
            .for_each(|handle| self.with_rank(handle, &step));
    }

    /// Takes a `step` of a rank, and does what the rank asks for.
    pub(super) fn with_rank(&mut self, handle: Handle, step: impl FnOnce(&mut Rank)) {
        let Some(rank) = self.ranks.get_mut(&handle) else { return };
        rank.run(self.now, step);
        self.is_in_a_hurry |= rank.is_in_a_hurry();
        while let Some(action) = rank.next_action() {
            let (table, from, me) = (&rank.group.table, rank.group.rank, self.me.process);
            match action {
                Action::Notify(notice) => self.outputs.push_back(Output::Notify(handle, notice)),
                Action::Send(to, message) => match (Envelope { comm: table.id, from, to, message }) {
                    envelope if table.peers[to].process == me => self.loopback.push_back(envelope),
                    envelope => {
                        self.connections.send(self.now, table.peers[to].process, envelope, &mut self.outputs)
                    }
                },
                Action::Acquire { peer, .. } | Action::Release(peer) if table.peers[peer].process == me => {}
                Action::Acquire { peer, is_mutual } => {
                    self.connections.acquire(self.now, &table.peers[peer], is_mutual);
                }
                Action::Release(peer) => self.connections.release(self.now, table.peers[peer].process),
            }
        }
        if let Some((parent, lost)) = rank.blame() {
            self.ranks.entry(parent).and_modify(|parent| parent.note_blame(lost));
        }
    }

    pub(super) fn remember(&mut self, start: Start, end: Result<Verdict, Departure>) {
        if self.recall(start).is_none() {
            self.failed_starts.truncate(MAX_RANKS);
            self.failed_starts.push_front((start, end));
        }
    }

    fn recall(&self, start: Start) -> Option<Result<Verdict, Departure>> {
        self.failed_starts.iter().find(|(known, _)| *known == start).map(|(_, end)| end.clone())
    }

    /// The answer to a hello for a rank that is not here.
    fn speak_for(&self, rank: Start, origin: Option<Origin>) -> Vec<Message> {
        let end = self.recall(rank).or_else(|| match origin {
            Some(Origin::Join(handle)) if self.joins.contains_key(&handle) => None,
            Some(Origin::Join(handle)) => {
                self.recall(Start::Join(handle)).or(Some(Err(Departure::Destroyed)))
            }
            Some(Origin::Parent { comm, rank, caller, is_bound }) => match self.handles.get(&(comm, rank)) {
                Some(parent) if !is_bound && self.ranks[parent].has_left_out(caller) => {
                    Some(Err(Departure::Aborted))
                }
                Some(parent) => self.ranks[parent].departure().filter(|_| is_bound).map(Err),
                None => Some(Err(Departure::Destroyed)),
            },
            None => Some(Err(Departure::Destroyed)),
        });
        match end {
            None => vec![Message::NotYet],
            Some(Ok(verdict)) => {
                vec![Message::News(News::Verdict(verdict)), Message::Absent(Departure::Aborted)]
            }
            Some(Err(how)) => vec![Message::Absent(how)],
        }
    }

    fn send(&mut self, process: ProcessId, envelope: Envelope) {
        match process == self.me.process {
            true => self.loopback.push_back(envelope),
            false => self.connections.send(self.now, process, envelope, &mut self.outputs),
        }
    }
}
