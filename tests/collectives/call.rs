//! One call, as all ranks see it: its data, and what it must produce.

use convoke::{DataType, Op};

use crate::number::{self, Format};
use crate::random::Random;

/// Data repeats after this many elements, so that large buffers cost the reference little. It is a prime,
/// and so no slice, lane or chunk starts where another does in the pattern, but by chance.
const PERIOD: usize = 251;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
    Reduce,
    AllToAll,
    Gather,
    Scatter,
    Barrier,
    /// A send and its receive. The other ranks do nothing.
    Transfer {
        from: usize,
        to: usize,
    },
}

/// How a pre-multiplied sum is given its factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factor {
    Value,
    Address,
}

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub kind: Kind,
    pub ranks: usize,
    pub count: usize,
    pub data_type: DataType,
    pub op: Op,
    pub root: usize,
    pub in_place: bool,
    /// Buffers start at any multiple of the element's size, which differs from rank to rank.
    pub skewed: bool,
    pub factor: Option<Factor>,
    pub biased: bool,
    /// The data gives the same result in any order of reduction, with any rounding on the way.
    pub exact: bool,
    pub seed: u64,
}

impl Kind {
    pub const REDUCTIONS: &[Self] = &[Self::AllReduce, Self::ReduceScatter, Self::Reduce];
    pub const COPIES: &[Self] =
        &[Self::AllGather, Self::Broadcast, Self::AllToAll, Self::Gather, Self::Scatter];

    pub fn reduces(self) -> bool {
        Self::REDUCTIONS.contains(&self)
    }
}

impl Call {
    /// The bytes of one block.
    pub fn bytes(&self) -> usize {
        self.count * self.data_type.size()
    }

    /// How many blocks the input and the output of `rank` have.
    pub fn blocks(&self, rank: usize) -> (usize, usize) {
        let at_root = |blocks| if rank == self.root { blocks } else { 0 };
        match self.kind {
            Kind::AllReduce => (1, 1),
            Kind::AllGather => (1, self.ranks),
            Kind::ReduceScatter => (self.ranks, 1),
            Kind::Broadcast => (at_root(1), 1),
            Kind::Reduce => (1, at_root(1)),
            Kind::AllToAll => (self.ranks, self.ranks),
            Kind::Gather => (1, at_root(self.ranks)),
            Kind::Scatter => (at_root(self.ranks), 1),
            Kind::Barrier => (0, 0),
            Kind::Transfer { from, to } => ((rank == from).into(), (rank == to).into()),
        }
    }

    /// The pattern of one block of a rank's input. Each replay of a graph has its own.
    pub fn input(&self, replay: usize, rank: usize, block: usize) -> Vec<u64> {
        self.pattern(Random::new((self.seed, replay, rank, block)))
    }

    pub fn bias(&self, replay: usize, rank: usize) -> Vec<u64> {
        self.pattern(Random::new((self.seed, replay, rank, "bias")))
    }

    pub fn scalar(&self, replay: usize, rank: usize) -> u64 {
        let replay = if self.factor == Some(Factor::Value) { 0 } else { replay };
        self.element(&mut Random::new((self.seed, replay, rank, "scalar")), false)
    }

    /// The pattern of one block of a rank's output.
    pub fn output(&self, replay: usize, rank: usize, block: usize) -> Vec<u64> {
        match self.kind {
            Kind::AllGather | Kind::Gather => self.input(replay, block, 0),
            Kind::Broadcast => self.input(replay, self.root, 0),
            Kind::AllToAll => self.input(replay, block, rank),
            Kind::Scatter => self.input(replay, self.root, rank),
            Kind::Transfer { from, .. } => self.input(replay, from, 0),
            Kind::Barrier => Vec::new(),
            Kind::ReduceScatter => self.reduction(replay, rank),
            Kind::AllReduce if self.biased => {
                self.combine(Op::Sum, &[self.reduction(replay, 0), self.bias(replay, rank)])
            }
            Kind::AllReduce | Kind::Reduce => self.reduction(replay, 0),
        }
    }

    fn reduction(&self, replay: usize, block: usize) -> Vec<u64> {
        let operand = |rank| {
            let input = self.input(replay, rank, block);
            let scalars = vec![self.scalar(replay, rank); input.len()];
            if self.factor.is_some() { self.combine(Op::Prod, &[input, scalars]) } else { input }
        };
        self.combine(self.op, &(0..self.ranks).map(operand).collect::<Vec<_>>())
    }

    fn combine(&self, op: Op, patterns: &[Vec<u64>]) -> Vec<u64> {
        let column = |index| patterns.iter().map(|pattern| pattern[index]).collect::<Vec<_>>();
        (0..patterns[0].len()).map(|index| number::reduce(self.data_type, op, &column(index))).collect()
    }

    /// All ranks have their odd values in the same places, so that these meet.
    fn pattern(&self, mut random: Random) -> Vec<u64> {
        (0..self.count.min(PERIOD)).map(|index| self.element(&mut random, index % 8 == 5)).collect()
    }

    fn element(&self, random: &mut Random, is_odd: bool) -> u64 {
        let any = random.bits() >> (64 - 8 * self.data_type.size());
        let Some(format) = Format::of(self.data_type).filter(|_| self.kind.reduces()) else { return any };
        let magnitude = match self.op {
            Op::Prod if self.exact => format.round(random.pick(&[0.5, 1.0, 2.0])),
            // Up to 8 of these add up to a whole number that the type holds. No zero has a sign.
            _ if self.exact => {
                let largest = if self.data_type.size() == 1 { 1 } else { 5 };
                return format.round(random.below(2 * largest + 1) as f64 - largest as f64);
            }
            _ if is_odd => {
                let subnormal = any % (1 << format.fraction_bits);
                let (largest, any) = (format.largest, any & !format.sign());
                random.pick(&[0, 0, 0, 0, subnormal, subnormal, any, largest, largest + 1, format.nan()])
            }
            // Every bit counts, and every sum has to round.
            _ => format.round(0.25) + any % (4 << format.fraction_bits),
        };
        magnitude | random.pick(&[0, format.sign()])
    }
}
