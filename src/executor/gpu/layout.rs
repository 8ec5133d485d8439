//! What the kernels read, as `kernels/layout.h` has it.

use bytemuck::{Pod, Zeroable};

use crate::algorithms::MAX_FLAGGED_GPUS;
use crate::device::gpu::Arguments;

/// The most lanes that a rank can have.
pub(crate) const MAX_LANES: usize = 64;
/// The most peers that a GPU rank's collectives can be linked to.
pub(crate) const MAX_LINKS: usize = 128;
/// The most sends and receives in one launch.
pub(super) const MAX_TRANSFERS: usize = 64;
/// The room for a rank's `State`, at the start of its device memory.
pub(super) const STATE_BYTES: usize = 1152;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Link {
    pub mine: u64,
    pub theirs: u64,
    pub counters: [u64; 3],
    pub flush: u64,
    pub peer: u32,
    pub depth: u32,
    pub slot_bytes: u32,
    pub spare: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Head {
    pub words: u32,
    pub lanes: u32,
    pub state: u64,
    pub links: u64,
    pub link_count: u16,
    pub counted: u16,
    pub threads: u32,
    pub status: u64,
    pub count: u64,
    pub shape: u32,
    pub ranks: u32,
    pub input: u64,
    pub output: u64,
    pub total_bytes: u64,
    pub chunk_bytes: u64,
    pub share_bytes: u64,
}

/// What follows the head in a `FlaggedTask`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Moves {
    pub port_bytes: u32,
    pub line_bytes: u32,
    pub pushes: u8,
    pub reduces: u8,
    pub forwards: u8,
    pub pulls: u8,
    pub rank: u8,
    pub input_chunk: u8,
    pub output_chunk: u8,
    pub shift: u8,
    pub push: [u64; MAX_FLAGGED_GPUS],
    pub source: [u64; MAX_FLAGGED_GPUS],
    pub forward: [u64; MAX_FLAGGED_GPUS],
    pub pull: [u64; MAX_FLAGGED_GPUS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Task {
    pub head: Head,
    pub program: u64,
    pub bias: u64,
    pub scratch: u64,
    pub scalar: u64,
    pub slice_bytes: u32,
    pub scratch_bytes: u32,
    pub program_words: u32,
    pub scalar_is_address: u16,
    pub mapped: u16,
    pub shifts: [u64; 2],
    pub declines: u32,
    pub fallback_word: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Transfers {
    pub count: u32,
    pub blocks: u32,
    pub threads: u32,
    pub counted: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Transfer {
    pub state: u64,
    pub status: u64,
    pub links: u64,
    pub buffer: u64,
    pub count: u64,
    pub shape: u32,
    pub element_bytes: u8,
    pub sends: u8,
    pub lanes: u8,
    pub first_block: u8,
}

const _: () = assert!(size_of::<Link>() == 64 && size_of::<Head>() == 96 && size_of::<Moves>() == 368 - 96);
const _: () = assert!(size_of::<Task>() == 168 && size_of::<Transfer>() == 48);

/// A kernel's arguments, filled from the front.
pub(super) struct Packer {
    pub arguments: Arguments,
    pub used: usize,
}

impl Packer {
    pub fn new() -> Box<Self> {
        Box::new(Self { arguments: Arguments([0; _]), used: 0 })
    }

    /// Appends `values`, which must fit, and pads to a whole word.
    #[inline]
    pub fn push<T: Pod>(&mut self, values: &[T]) {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        bytemuck::cast_slice_mut(&mut self.arguments.0)[self.used..][..bytes.len()].copy_from_slice(bytes);
        self.used += bytes.len().next_multiple_of(8);
    }
}
