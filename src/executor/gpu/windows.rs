//! Whether, and at which addresses, a GPU rank's peers can reach its buffers.
//!
//! Threads of one process reach any plain allocation where it is. Other processes reach only *windows*: ranges
//! that all ranks have registered together, and that each has imported at an address of its own.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Launcher;
use super::memo::Memo;
use crate::algorithms::Mapping;
use crate::call::request::Request;
use crate::device::gpu::{Gpu, Memory};
use crate::error::Result;
use crate::executor::Setting;

/// One rank's view of one registration.
pub(crate) struct Window {
    pub range: Range<u64>,
    /// By link, what to add to an address in the range for that peer. `None` if some peer has no mapping.
    pub shifts: Option<Memory>,
    /// The peers' sides, which they may use until they too have released the window.
    pub _imports: Vec<Memory>,
}

#[derive(Default)]
pub(super) struct Windows {
    /// By number, which is the same on all ranks.
    open: BTreeMap<u64, Window>,
    released: BTreeMap<u64, Window>,
    registered: u64,
}

impl Windows {
    /// The shifts for the input and the output, zero where none is needed; `None` if peers cannot reach both.
    #[inline]
    pub fn reach(&self, gpu: &Gpu, setting: &Setting, request: &Request) -> Result<Option<[u64; 2]>> {
        let (inputs, outputs) = request.blocks(setting.rank, setting.topology.ranks());
        let shifts = |start: u64, blocks: usize| -> Result<_> {
            let end = start + (blocks * request.call.bytes()) as u64;
            Ok(match self.registered {
                _ if blocks == 0 => Some(0),
                0 => gpu.is_plain(start)?.then_some(0),
                _ => (self.open.values())
                    .filter(|window| window.range.start <= start && end <= window.range.end)
                    .find_map(|window| window.shifts.as_ref().map(Memory::address)),
            })
        };
        Ok(shifts(request.input as u64, inputs)?.zip(shifts(request.output as u64, outputs)?).map(Into::into))
    }
}

impl Launcher {
    /// Returns the window's number. From here on large calls try the mapped wire, so every rank does this at
    /// the same place among its calls.
    pub fn add_window(&mut self, window: Window, mapping: Mapping) -> u64 {
        self.plans.remap(self.setting.topology.clone().with_mapping(mapping));
        (self.offers, self.flagged_groups) = (Memo::new(), Memo::new());
        self.windows.registered += 1;
        self.windows.open.insert(self.windows.registered, window);
        self.windows.registered
    }

    pub fn has_had_windows(&self) -> bool {
        self.windows.registered > 0
    }

    /// Offers peers the window no longer.
    pub fn release_window(&mut self, number: u64) {
        self.windows.released.extend(self.windows.open.remove_entry(&number));
    }

    pub fn open_windows(&self) -> Vec<u64> {
        self.windows.open.keys().copied().collect()
    }

    /// Unmaps the released windows that are open on no rank.
    pub fn close_windows(&mut self, is_open_somewhere: impl Fn(&u64) -> bool) {
        let released = std::mem::take(&mut self.windows.released).into_iter();
        let (kept, closed): (_, BTreeMap<_, _>) = released.partition(|(number, _)| is_open_somewhere(number));
        self.windows.released = kept;
        self.order.activity().outlive(closed);
    }
}
