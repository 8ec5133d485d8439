//! What the kernels read, as `kernels/layout.h` has it. That file says what the fields mean, and
//! `tests/layouts.rs` compares the two.

use bytemuck::{Pod, Zeroable};

/// The most lanes that a rank can have.
pub(crate) const MAX_LANES: usize = 64;
/// The most peers that a GPU rank's collectives can be linked to.
pub(crate) const MAX_LINKS: usize = 128;
/// The room for a rank's `State`, at the start of its device memory.
pub(super) const STATE_BYTES: usize = 1152;
/// Where `closed` is in it, and its value while the rank is suspended.
pub(super) const CLOSED_AT: usize = 8;
pub(super) const SUSPENDED: u64 = 2;

macro_rules! layouts {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            #[derive(Clone, Copy, Default, Pod, Zeroable)]
            #[repr(C)]
            pub(super) struct $name {
                $(pub $field: $type),*
            }
        )*

        /// Tells `check` of each field: its struct's name and size, and its own name, offset and size.
        #[cfg(test)]
        #[allow(dead_code, reason = "tests/layouts.rs calls it")]
        pub(super) fn for_each_field(mut check: impl FnMut(&str, usize, &str, usize, usize)) {
            $($(
                let offset = std::mem::offset_of!($name, $field);
                check(stringify!($name), size_of::<$name>(), stringify!($field), offset, size_of::<$type>());
            )*)*
        }
    };
}

layouts! {
    Link {
        mine: u64,
        theirs: u64,
        incoming: u64,
        outgoing: u64,
        sent: u64,
        received: u64,
        credit: u64,
        flush: u64,
        outbox: u64,
        peer: u16,
        depth: u16,
        slot_bytes: u32,
        cursor: [u64; 2],
    }

    Rank {
        state: u64,
        status: u64,
        links: u64,
        scratch: u64,
        outbox: u64,
        scratch_bytes: u32,
        outbox_bytes: u32,
        lines_at: u32,
        line_bytes: u32,
        rank: u16,
        ranks: u16,
        link_count: u16,
        spare: u16,
    }

    Cut { chunk_bytes: u64, share_bytes: u64, slice_bytes: u32, program: u32 }

    Task {
        count: u64,
        input: u64,
        output: u64,
        total_bytes: u64,
        shape: u32,
        extras: u32,
        wire: u8,
        lanes: u8,
        shift: u8,
        messages: u8,
        spread_from: u8,
        spare: [u8; 3],
        cut: Cut,
        spread: Cut,
    }

    Extras {
        bias: u64,
        scalar: u64,
        scalar_is_address: u32,
        declines: u32,
        shifts: [u64; 2],
        fallback: Cut,
    }

    Run { first: u8, count: u8, by_peer: u8 }

    Outline {
        pushes: Run,
        pulls: Run,
        keeps: u8,
        reduces: u8,
        forwards: u8,
        input_chunk: u8,
        output_chunk: u8,
        spare: [u8; 5],
    }

    Replay { state: u64, status: u64 }

    FlaggedCall { input: u64, output: u64, count: u32, shape: u32 }

    FlaggedCut {
        total_bytes: u32,
        chunk_bytes: u32,
        share_bytes: u32,
        shift: u8,
        first_lane: u8,
        lanes: u8,
        messages: u8,
        outline: [u64; 2],
    }

    FlaggedTask { call: FlaggedCall, cut: FlaggedCut, spread: FlaggedCut }

    FlaggedLaunch { replay: Replay, rank: Rank, threads: u16, blocks: u16, tasks: u16, counted: u16, offer: u64 }

    ListLaunch { replay: Replay, pinned: u64, words: u32, first_item: u32, counted: u64 }

    Item { words: u32, has_transfers: u32, first_block: u32, blocks: u32 }

    Calls { item: Item, rank: Rank, count: u32, offer: u32 }

    Transfers { item: Item, routes: u32, strands: u32 }

    Route { state: u64, status: u64, links: u64, first_strand: u32, sends: u32, transfers: u32, count: u32 }

    Stamp { state: u64, status: u64, ring: u64, counted: u32, calls: u32 }

    Transfer { buffer: u64, count: u64, share_bytes: u64, shape: u32, element_bytes: u16, lanes: u16 }
}
