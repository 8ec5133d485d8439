//! What calls do to buffers, if they run one after another.
//!
//! A block is an arithmetic progression, and so is a sum of blocks. So the model's cost does not grow with counts.

use super::{Call, Kind, MEMBERS, RANKS};
use crate::random::Random;

#[derive(Clone, Copy)]
pub struct Block {
    first: u32,
    step: u32,
}

pub type Contents = [Block; RANKS];

/// What the ranks do together: a collective, with each member's call in the communicator's order, or a send and
/// its receive. Each call comes with the rank that makes it.
pub type Operation = Vec<(usize, Call)>;

/// Each rank's buffers.
#[derive(Default)]
pub struct Model(pub [Vec<Contents>; RANKS]);

impl Block {
    pub fn filled(byte: u8) -> Self {
        Self { first: u32::from_ne_bytes([byte; 4]), step: 0 }
    }

    pub fn append(self, count: usize, words: &mut Vec<u32>) {
        words.extend((0..count as u32).map(|index| self.first.wrapping_add(self.step.wrapping_mul(index))));
    }

    fn add(self, other: Self) -> Self {
        Self { first: self.first.wrapping_add(other.first), step: self.step.wrapping_add(other.step) }
    }
}

/// What a buffer holds at the start.
pub fn initial(rank: usize, buffer: usize) -> Contents {
    let mut random = Random::new((rank, buffer));
    std::array::from_fn(|_| Block { first: random.bits() as u32, step: random.bits() as u32 })
}

impl Model {
    pub fn apply(&mut self, operation: &Operation) {
        let inputs: Vec<_> =
            operation.iter().filter_map(|(rank, call)| Some(self.0[*rank][call.input?])).collect();
        let sum = |block: usize| inputs.iter().map(|input| input[block]).reduce(Block::add).unwrap();
        for (me, &(rank, call)) in operation.iter().enumerate() {
            let members = 0..MEMBERS[call.comm].len();
            let blocks: Vec<_> = match call.kind {
                Kind::AllReduce => (0..RANKS).map(sum).collect(),
                Kind::AllGather => members.map(|from| inputs[from][0]).collect(),
                Kind::ReduceScatter => vec![sum(me)],
                Kind::AllToAll => members.map(|from| inputs[from][me]).collect(),
                Kind::Broadcast(root) => vec![inputs[root][0]],
                Kind::Reduce(root) if root == me => vec![sum(0)],
                Kind::Receive(_) => vec![inputs[0][0]],
                Kind::Reduce(_) | Kind::Send(_) => continue,
            };
            self.0[rank][call.output.unwrap()][..blocks.len()].copy_from_slice(&blocks);
        }
    }
}
