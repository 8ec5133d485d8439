//! The one body of cases that every set-up runs. It is plain data, which all ranks work out alike.

use convoke::{DataType, Op};

use crate::call::{Call, Factor, Kind};
use crate::random::Random;

const KIB: usize = 1 << 10;

/// A batch is closed once its buffers come to about this much.
const BATCH_BYTES: usize = 3 << 20;

/// Groups of calls that are made one after another, with nothing between them, and checked afterwards.
pub struct Batch {
    pub name: &'static str,
    pub manner: Manner,
    pub groups: Vec<Vec<Call>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    Plain,
    /// Each call goes on another stream than the last.
    TwoStreams,
    /// Captured once, and replayed on changing data.
    Graph,
    /// All groups are started before any is waited for.
    Background,
}

/// How much to ask of a set-up.
#[derive(Clone, Copy, Debug)]
pub struct Scope {
    /// One in this many of the cases is run.
    pub thinning: usize,
    /// Bytes in a block that are enough for the wire of large calls.
    pub large: usize,
    /// Bytes in a buffer that are enough for several slices on every lane.
    pub huge: usize,
    /// See [`Call::exact`].
    pub exact: bool,
    pub seed: u64,
}

pub struct Cases {
    ranks: usize,
    scope: Scope,
    random: Random,
    batches: Vec<Batch>,
}

impl Cases {
    pub fn all(ranks: usize, scope: Scope) -> Vec<Batch> {
        let mut cases = Self::new(ranks, scope);
        cases.sizes();
        cases.arithmetic();
        cases.factors_and_biases();
        cases.many_small_calls();
        cases.transfers();
        cases.medleys();
        cases.batches
    }

    /// Random groups alone.
    pub fn medley(ranks: usize, scope: Scope) -> Vec<Batch> {
        let mut cases = Self::new(ranks, scope);
        cases.medleys();
        cases.batches
    }

    fn new(ranks: usize, scope: Scope) -> Self {
        Self { ranks, scope, random: Random::new(scope.seed), batches: Vec::new() }
    }

    /// Every collective, on either side of every power of two: wherever a threshold lies, it is crossed.
    fn sizes(&mut self) {
        let powers = (2..=self.scope.large.ilog2()).map(|bit| 1 << bit);
        let mut calls = Vec::new();
        for bytes in [0, 1, 112].into_iter().chain(powers) {
            for &kind in [Kind::REDUCTIONS, Kind::COPIES].concat().iter() {
                let call = self.call(kind, bytes);
                let count = if bytes < 4 { bytes } else { call.count + self.random.below(3) - 1 };
                calls.push(Call { count, in_place: false, ..call });
                calls.push(Call { in_place: true, ..self.call(kind, bytes * 5 / 4) });
            }
        }
        self.add_some("sizes", calls);

        let Scope { huge, large, .. } = self.scope;
        let per_rank = (huge / self.ranks).max(large) + 24;
        let calls =
            [(Kind::AllReduce, huge + 24), (Kind::AllGather, per_rank), (Kind::ReduceScatter, per_rank)];
        let calls = calls.map(|(kind, bytes)| vec![self.call_of(kind, DataType::F32, bytes)]);
        self.add("several slices", Manner::Plain, calls.into());
    }

    /// Every type with every operator, at a size for each wire.
    fn arithmetic(&mut self) {
        let mut calls = Vec::new();
        for bytes in [100, 9 * KIB, self.scope.large] {
            for &data_type in DataType::ALL {
                for &op in Op::ALL.iter().filter(|op| op.accepts(data_type)) {
                    let kind = self.random.pick(&[Kind::AllReduce, Kind::AllReduce, Kind::Reduce]);
                    calls.push(Call { op, ..self.call_of(kind, data_type, bytes + 40) });
                    if bytes < self.scope.large {
                        calls.push(Call { op, ..self.call_of(Kind::ReduceScatter, data_type, bytes) });
                    }
                }
            }
        }
        self.add_some("arithmetic", calls);
    }

    fn factors_and_biases(&mut self) {
        let mut calls = Vec::new();
        for &data_type in DataType::ALL {
            for bytes in [72, 20 * KIB + 8, self.scope.large] {
                let (kind, factor) =
                    (self.random.pick(Kind::REDUCTIONS), self.random.pick(&[Factor::Value, Factor::Address]));
                let bytes_each = if kind == Kind::ReduceScatter { bytes / self.ranks } else { bytes };
                calls.push(Call {
                    op: Op::Sum,
                    factor: Some(factor),
                    ..self.call_of(kind, data_type, bytes_each)
                });
                calls.push(Call { biased: true, ..self.call_of(Kind::AllReduce, data_type, bytes) });
            }
        }
        self.add_some("factors and biases", calls);
    }

    /// Enough in a row for flags to wrap several times, with lengths that leave stale lines behind.
    fn many_small_calls(&mut self) {
        let calls = (400 / self.scope.thinning).max(100);
        let small = |_| {
            let kind = self.random.pick(&[
                Kind::AllReduce,
                Kind::AllReduce,
                Kind::AllGather,
                Kind::Broadcast,
                Kind::Barrier,
            ]);
            let bytes = if self.random.one_in(32) { 2 * KIB } else { self.random.below(100) };
            vec![self.call(kind, bytes)]
        };
        let groups = (0..calls).map(small).collect();
        self.add("many small calls", Manner::Plain, groups);

        // The root runs ahead as far as it is let.
        let one_way = (0..100).map(|_| vec![Call { root: 0, ..self.call(Kind::Broadcast, 24) }]).collect();
        self.add("one way", Manner::Plain, one_way);
    }

    fn transfers(&mut self) {
        let (ranks, last) = (self.ranks, self.ranks - 1);
        let ring = |distance| (0..ranks).map(move |from| (from, (from + distance) % ranks));
        let mut groups = Vec::new();
        for bytes in [0, 1, 200, 40 * KIB, self.scope.huge / 2] {
            groups.push(self.transfer_group(ring(0), bytes));
            groups.push(self.transfer_group(ring(1), bytes));
            groups.push(self.transfer_group([(last, 0)], bytes));
        }
        groups.push(self.transfer_group([(0, last); 5], self.scope.large));
        groups.push(self.transfer_group((0..ranks).flat_map(ring), 70 * KIB));
        // More than one launch has room for: to one peer, to oneself, and to all.
        groups.push(self.transfer_group((0..70).flat_map(|_| ring(1)), 300));
        groups.push(self.transfer_group([(0, 0); 70], 300));
        groups.push(self.transfer_group((0..ranks).cycle().take(40).flat_map(ring), 3 * KIB));
        self.add("transfers", Manner::Plain, groups);

        let both_ways = (0..4).map(|_| self.transfer_group(ring(1).chain(ring(last)), 40 * KIB)).collect();
        self.add("transfers on two streams", Manner::TwoStreams, both_ways);
    }

    /// Anything after anything, in every manner.
    fn medleys(&mut self) {
        let length = (32 / self.scope.thinning).max(6);
        for manner in [Manner::Plain, Manner::TwoStreams, Manner::Background, Manner::Graph] {
            let group = |_| (0..self.random.pick(&[1, 1, 1, 2, 5])).map(|_| self.any_call()).collect();
            let groups = (0..length).map(group).collect();
            self.add("medley", manner, groups);
        }
    }

    fn any_call(&mut self) -> Call {
        let transfer =
            Kind::Transfer { from: self.random.below(self.ranks), to: self.random.below(self.ranks) };
        let kind = self.random.pick(
            &[Kind::REDUCTIONS, Kind::COPIES, &[Kind::AllReduce, Kind::Barrier, transfer, transfer]].concat(),
        );
        let most = (2 * self.scope.large) >> self.random.below(self.scope.large.ilog2() as usize);
        let bytes = self.random.below(most);
        let call = self.call(kind, bytes);
        let factor = self.random.pick(&[None, Some(Factor::Value), Some(Factor::Address)]);
        Call {
            factor: factor.filter(|_| kind.reduces() && call.op == Op::Sum),
            biased: kind == Kind::AllReduce && self.random.one_in(4),
            ..call
        }
    }

    /// Of between half of `bytes` and all, so that transfers on one route differ in their lanes.
    fn transfer_group(&mut self, pairs: impl IntoIterator<Item = (usize, usize)>, bytes: usize) -> Vec<Call> {
        let transfer = |(from, to)| {
            let bytes = bytes - self.random.below(bytes / 2 + 1);
            self.call(Kind::Transfer { from, to }, bytes)
        };
        pairs.into_iter().map(transfer).collect()
    }

    fn call(&mut self, kind: Kind, bytes: usize) -> Call {
        let data_type = self.random.pick(DataType::ALL);
        self.call_of(kind, data_type, bytes)
    }

    /// What the arguments leave open is left to chance.
    fn call_of(&mut self, kind: Kind, data_type: DataType, bytes: usize) -> Call {
        let op = self.random.pick(Op::ALL);
        Call {
            kind,
            ranks: self.ranks,
            count: bytes.div_ceil(data_type.size()),
            data_type,
            op: if op.accepts(data_type) { op } else { Op::Sum },
            root: self.random.below(self.ranks),
            in_place: !matches!(kind, Kind::Transfer { .. }) && self.random.one_in(2),
            skewed: self.random.one_in(2),
            factor: None,
            biased: false,
            exact: self.scope.exact,
            seed: self.random.bits(),
        }
    }

    fn add_some(&mut self, name: &'static str, mut calls: Vec<Call>) {
        calls.retain(|_| self.random.one_in(self.scope.thinning));
        self.add(name, Manner::Plain, calls.into_iter().map(|call| vec![call]).collect());
    }

    fn add(&mut self, name: &'static str, manner: Manner, groups: Vec<Vec<Call>>) {
        let mut bytes = BATCH_BYTES;
        for group in groups {
            if bytes >= BATCH_BYTES {
                self.batches.push(Batch { name, manner, groups: Vec::new() });
                bytes = 0;
            }
            let weight = |call: &Call| (call.blocks(call.root).0 + call.blocks(call.root).1) * call.bytes();
            bytes += group.iter().map(weight).sum::<usize>();
            self.batches.last_mut().unwrap().groups.push(group);
        }
    }
}
