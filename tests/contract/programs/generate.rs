//! Draws a program. All ranks take part in its operations in one order, so it cannot deadlock.

use super::hazards::{add_waits, conflict};
use super::model::{self, Block, Model, Operation};
use super::{Call, Kind, MEMBERS, Part, RANKS, STREAMS, Step};
use crate::random::Random;

/// Words in a block. The last is enough for the wire of large calls.
const COUNTS: [usize; 6] = [0, 1, 37, 1000, 20_000, 140_000];

struct Generator {
    random: Random,
    /// A program has few counts, so that its calls share buffers and look alike.
    counts: [usize; 3],
    parts: [Part; RANKS],
    model: Model,
    /// The graphs that are alive: each one's number, and what it does.
    graphs: Vec<(usize, Vec<Operation>)>,
}

/// Some collectives, which all ranks group alike, and then some messages, which each rank groups in its own way.
#[derive(Default)]
struct Round {
    operations: Vec<Operation>,
    groups: [Vec<Vec<Call>>; RANKS],
    /// Each rank has one group, with its transfers anywhere among the collectives.
    is_mixed: bool,
}

pub fn program(mut random: Random, length: usize) -> [Part; RANKS] {
    let usual = random.pick(&COUNTS[1..5]);
    let counts = [usual, usual, random.pick(&COUNTS)];
    let mut generator =
        Generator { random, counts, parts: Default::default(), model: Model::default(), graphs: Vec::new() };
    for number in 0..length {
        (0..RANKS).for_each(|rank| generator.work_alone(rank));
        match generator.random.below(8) {
            _ if number == 0 => generator.capture(number),
            0 => generator.capture(number),
            1..4 if !generator.graphs.is_empty() => generator.replay(),
            _ => generator.eager(),
        }
    }
    let Generator { mut parts, model, .. } = generator;
    for (part, expected) in parts.iter_mut().zip(model.0) {
        part.steps = add_waits(std::mem::take(&mut part.steps), expected.len());
        part.expected = expected;
    }
    parts
}

impl Generator {
    fn work_alone(&mut self, rank: usize) {
        let (stream, buffers) = (self.random.below(STREAMS), self.parts[rank].buffers.len());
        let step = match self.random.below(8) {
            0 | 1 => Step::Delay { stream },
            2 => Step::Renew { stream },
            3 if buffers > 0 => {
                let (buffer, byte) = (self.random.below(buffers), self.random.bits() as u8);
                self.model.0[rank][buffer] = [Block::filled(byte); RANKS];
                Step::Fill { buffer, byte, stream }
            }
            _ => return,
        };
        self.parts[rank].steps.push(step);
    }

    fn eager(&mut self) {
        let round = self.round();
        round.operations.iter().for_each(|operation| self.model.apply(operation));
        for (part, groups) in self.parts.iter_mut().zip(round.groups) {
            let step =
                |calls: Vec<_>| Step::Group { is_bare: calls.len() == 1 && !self.random.one_in(4), calls };
            part.steps.extend(groups.into_iter().map(step));
        }
    }

    fn capture(&mut self, graph: usize) {
        let rounds: Vec<_> = (0..=self.random.below(2)).map(|_| self.round()).collect();
        for (rank, part) in self.parts.iter_mut().enumerate() {
            let groups = rounds.iter().flat_map(|round| round.groups[rank].clone()).collect();
            part.steps.push(Step::Capture { graph, groups });
        }
        self.graphs.push((graph, rounds.into_iter().flat_map(|round| round.operations).collect()));
    }

    fn replay(&mut self) {
        let (index, is_last) = (self.random.below(self.graphs.len()), self.random.one_in(6));
        let (graph, ref operations) = self.graphs[index];
        operations.iter().for_each(|operation| self.model.apply(operation));
        for part in &mut self.parts {
            part.steps.push(Step::Replay { graph, stream: self.random.below(STREAMS) });
            part.steps.extend(is_last.then_some(Step::DestroyGraph(graph)));
        }
        if is_last {
            self.graphs.remove(index);
        }
    }

    fn round(&mut self) -> Round {
        let (collectives, messages) =
            self.random.pick(&[(1, 0), (1, 0), (2, 0), (6, 0), (0, 1), (0, 9), (2, 5)]);
        let mut round = Round { is_mixed: self.random.one_in(3), ..Round::default() };
        round.groups.iter_mut().for_each(|groups| groups.push(Vec::new()));
        (0..collectives).for_each(|_| self.collective(&mut round));
        let comm = self.comm();
        (0..messages).for_each(|_| self.message(&mut round, comm));
        for groups in &mut round.groups {
            groups.retain(|calls| !calls.is_empty());
            // Collectives keep their order, and so do the transfers of each direction.
            let [sends, receives] =
                [(); 2].map(|()| self.random.below(3) + if round.is_mixed { 0 } else { 2 });
            let place = |call: &Call| match call.kind {
                Kind::Send(_) => sends,
                Kind::Receive(_) => receives,
                _ => 1,
            };
            groups.iter_mut().for_each(|calls| calls.sort_by_key(place));
        }
        round
    }

    fn comm(&mut self) -> usize {
        self.random.pick(&[0, 0, 0, 1, 2])
    }

    fn collective(&mut self, round: &mut Round) {
        let (comm, count) = (self.comm(), self.random.pick(&self.counts));
        let root = self.random.below(MEMBERS[comm].len());
        let kinds =
            [Kind::AllGather, Kind::ReduceScatter, Kind::AllToAll, Kind::Broadcast(root), Kind::Reduce(root)];
        let kind = if self.random.one_in(2) { Kind::AllReduce } else { self.random.pick(&kinds) };
        let operation = MEMBERS[comm].iter().map(|&rank| self.call(round, rank, kind, comm, count)).collect();
        round.operations.push(operation);
    }

    fn message(&mut self, round: &mut Round, comm: usize) {
        let (members, count) = (MEMBERS[comm], self.random.pick(&self.counts));
        let [from, to] = [(); 2].map(|()| self.random.below(members.len()));
        for end in [from, to] {
            if !round.is_mixed && self.random.one_in(3) {
                round.groups[members[end]].push(Vec::new());
            }
        }
        let send = self.call(round, members[from], Kind::Send(to), comm, count);
        let receive = self.call(round, members[to], Kind::Receive(from), comm, count);
        round.operations.push(vec![send, receive]);
    }

    /// Adds a call to the rank's latest group.
    fn call(
        &mut self,
        round: &mut Round,
        rank: usize,
        kind: Kind,
        comm: usize,
        count: usize,
    ) -> (usize, Call) {
        let group = round.groups[rank].last_mut().unwrap();
        let stream = group.last().filter(|_| !self.random.one_in(3)).map(|earlier| earlier.stream);
        let stream = stream.unwrap_or_else(|| self.random.below(STREAMS));
        // Within a group, a call may depend on an earlier collective of its communicator or its stream.
        let follows = |earlier: &Call| {
            let may_be_moved = round.is_mixed && kind.is_transfer();
            !earlier.kind.is_transfer() && !may_be_moved && (earlier.comm == comm || earlier.stream == stream)
        };
        let mut call = Call { kind, comm, stream, input: None, output: None };
        let is_legal = |call: Call| group.iter().all(|earlier| follows(earlier) || !conflict(earlier, &call));
        if !matches!(kind, Kind::Receive(_)) {
            call.input = Some(self.buffer(rank, count, |input| is_legal(Call { input, ..call })));
        }
        // The other collectives' forms in place need an offset.
        let may_be_in_place = !matches!(kind, Kind::AllGather | Kind::ReduceScatter);
        if !matches!(kind, Kind::Send(_)) {
            let fits =
                |output| is_legal(Call { output, ..call }) && (may_be_in_place || output != call.input);
            call.output = Some(self.buffer(rank, count, fits));
        }
        group.push(call);
        (rank, call)
    }

    /// Mostly one of the latest buffers that `fits`, and otherwise a new one.
    fn buffer(&mut self, rank: usize, count: usize, fits: impl Fn(Option<usize>) -> bool) -> usize {
        let buffers = &mut self.parts[rank].buffers;
        let all = (0..buffers.len()).rev().filter(|&buffer| buffers[buffer] == count && fits(Some(buffer)));
        let latest: Vec<_> = all.take(4).collect();
        if !latest.is_empty() && !self.random.one_in(4) {
            return self.random.pick(&latest);
        }
        self.model.0[rank].push(model::initial(rank, buffers.len()));
        buffers.push(count);
        buffers.len() - 1
    }
}
