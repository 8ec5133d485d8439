//! Divides what a group has for one GPU into launches. Most groups need one.
//!
//! The blocks of a launch do not wait for each other, so a call that depends on another's buffers starts a new one.
//! Sends and receives must all progress together. They go into the last launch, unless a collective depends on them.

use std::mem::take;

use parking_lot::MutexGuard;
use rustc_hash::FxHashMap;

use super::footprint::{Buffers, Footprint};
use crate::call::Call;
use crate::call::number::DataType;
use crate::call::request::{Request, overlap};
use crate::communicator::{Executor, Rank};
use crate::error::Result;
use crate::executor::gpu::{Launcher, Part};

/// One launch. Its parts name ranks by their index in [`Stages::ranks`].
#[derive(Default)]
pub(super) struct Stage {
    pub calls: Vec<Part>,
    pub transfers: Vec<Part>,
}

pub(super) struct Stages<'a> {
    ranks: &'a [&'a Rank],
    done: Vec<Stage>,
    open: Stage,
    footprint: Footprint,
    /// The open stage's latest calls by rank and start of the output.
    numbers: FxHashMap<(usize, usize), Made>,
    counts: Vec<usize>,
    /// The user's sends and receives, until they get a stage. Of them, `made` come before the call at hand.
    waiting: Vec<Part>,
    made: usize,
    made_footprint: Footprint,
}

/// A call, with its number among its rank's.
struct Made {
    call: Call,
    buffers: Buffers,
    number: usize,
}

impl<'a> Stages<'a> {
    /// So many `parts` of collectives will follow.
    pub fn new(ranks: &'a [&'a Rank], transfers: Vec<Part>, parts: usize) -> Self {
        let (done, footprint, made_footprint) = Default::default();
        let open = Stage { calls: Vec::with_capacity(parts), transfers: Vec::new() };
        let numbers = FxHashMap::with_capacity_and_hasher(parts, Default::default());
        let counts = vec![0; ranks.len()];
        Self { ranks, done, open, footprint, numbers, counts, waiting: transfers, made: 0, made_footprint }
    }

    /// Adds the next collective, as far as it is this GPU's: a part for each of its ranks here, and their internal
    /// `transfers`. It was made after the first `transfers_before` sends and receives.
    pub fn add(&mut self, parts: &[Part], mut transfers: Vec<Part>, transfers_before: usize) -> Result<()> {
        while self.made < transfers_before.min(self.waiting.len()) {
            self.made_footprint.add(self.buffers(&self.waiting[self.made]));
            self.made += 1;
        }
        let all = || parts.iter().chain(&transfers);
        if self.made > 0 && all().any(|part| self.conflicts(&self.made_footprint, part)) {
            self.add_waiting();
            self.close();
        }
        let may_join = |part: &Part| {
            let buffers = self.buffers(part);
            (transfers.is_empty() && self.repeats(part, &buffers)) || !self.footprint.conflicts(&buffers)
        };
        if !all().all(may_join) {
            self.close();
        }
        self.stage_inputs(&mut transfers)?;

        for mut part in parts.iter().copied() {
            self.counts[part.rank] += 1;
            let (buffers, number) = (self.buffers(&part), self.counts[part.rank]);
            let made = Made { call: part.request.call, buffers: buffers.clone(), number };
            // An earlier call with the same output is one that this repeats, or the stage would have been closed.
            match self.numbers.insert((part.rank, buffers[0].start), made) {
                Some(earlier) if !buffers[0].is_empty() => part.repeats = number - earlier.number,
                _ => self.footprint.add(buffers),
            }
            self.open.calls.push(part);
        }
        // A peer's next collective may wait for these.
        if !transfers.is_empty() {
            self.open.transfers = transfers;
            self.close();
        }
        Ok(())
    }

    pub fn finish(mut self) -> Vec<Stage> {
        self.add_waiting();
        self.close();
        self.done
    }

    /// Whether `part` repeats a call of the open stage without reading its output. The two may share a launch: they
    /// run on the same lanes, unless they repeat each other on all ranks, and so write the same bytes.
    fn repeats(&self, part: &Part, buffers: &Buffers) -> bool {
        let call = &part.request.call;
        let is_same = |earlier: &Made| earlier.call == *call && earlier.buffers == *buffers;
        let is_in_place = || buffers[1..].iter().any(|read| overlap(read, &buffers[0]));
        // A mapped call divides its bytes among lanes in another way if some rank declines.
        let is_mapped = || lock(self.ranks[part.rank]).is_some_and(|mut launcher| launcher.maps(call));
        self.numbers.get(&(part.rank, buffers[0].start)).is_some_and(is_same)
            && !is_in_place()
            && !call.premultiplied
            && !is_mapped()
    }

    /// Copies aside, in a stage of their own, the inputs of the sends that a receive will overwrite.
    fn stage_inputs(&mut self, transfers: &mut [Part]) -> Result<()> {
        let mut copies = Vec::new();
        for parts in transfers.chunk_by_mut(|a, b| a.rank == b.rank) {
            let (index, (me, ranks)) = (parts[0].rank, self.place(&parts[0]));
            let room = |part: &Part| {
                part.request.staged_input(ranks).map_or(0, |range| range.len().next_multiple_of(128))
            };
            let total = parts.iter().map(room).sum();
            let Some(mut launcher) = lock(self.ranks[index]).filter(|_| total > 0) else { continue };
            let mut to = std::ptr::with_exposed_provenance_mut::<u8>(launcher.staging(total)? as usize);
            for part in parts.iter_mut().filter(|part| room(part) > 0) {
                let (bytes, next) = (part.request.call.bytes(), to.wrapping_add(room(part)));
                let send = Request::send(part.request.input, bytes, DataType::U8, me);
                let receive = Request::receive(to, bytes, DataType::U8, me);
                copies.extend([send, receive].map(|request| Part { request: request.internal(), ..*part }));
                (part.request, to) = (part.request.reading(to), next);
            }
        }
        if !copies.is_empty() {
            self.close();
            self.done.push(Stage { calls: Vec::new(), transfers: copies });
        }
        Ok(())
    }

    fn add_waiting(&mut self) {
        if self.waiting.iter().any(|part| self.conflicts(&self.footprint, part)) {
            self.close();
        }
        (self.open.transfers, self.made_footprint) = (take(&mut self.waiting), Footprint::default());
    }

    fn close(&mut self) {
        let mut stage = take(&mut self.open);
        // Each rank's calls stand together, as far as no other communicator's came between.
        let identity = |part: &Part| self.ranks[part.rank].setting.identity;
        let runs = stage.calls.chunk_by_mut(|a, b| identity(a) == identity(b));
        runs.for_each(|run| run.sort_by_key(|part| part.rank));
        if !stage.calls.is_empty() || !stage.transfers.is_empty() {
            self.done.push(stage);
        }
        self.footprint = Footprint::default();
        self.numbers.clear();
    }

    fn conflicts(&self, footprint: &Footprint, part: &Part) -> bool {
        footprint.conflicts(&self.buffers(part))
    }

    fn buffers(&self, part: &Part) -> Buffers {
        let (rank, ranks) = self.place(part);
        part.request.ranges(rank, ranks)
    }

    /// The part's rank in its communicator, and how many that has.
    fn place(&self, part: &Part) -> (usize, usize) {
        let setting = &self.ranks[part.rank].setting;
        (setting.rank, setting.topology.ranks())
    }
}

/// Whoever needs several of these takes them in order of address.
pub(super) fn lock(rank: &Rank) -> Option<MutexGuard<'_, Launcher>> {
    match &rank.executor {
        Executor::Gpu(launcher) => Some(launcher.lock()),
        Executor::Host(_) => None,
    }
}
