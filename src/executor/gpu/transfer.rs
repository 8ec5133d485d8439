//! Sends and receives as an item of a launch, in which they all move side by side.

use std::ops::DerefMut;

use super::layout::{self, Item, Transfer, Transfers};
use super::list::List;
use super::{Launcher, Part};
use crate::device::gpu::{Coherence, Memory};
use crate::error::Result;

/// Adds the item, with no blocks yet. Returns its place, and the most blocks that it can use.
pub(super) fn pack<L: DerefMut<Target = Launcher>>(
    list: &mut List,
    ranks: &[L],
    parts: &[Part],
) -> (usize, usize) {
    let mut sorted: Vec<_> =
        parts.iter().filter_map(|part| Some((part.rank, part.request.route?, part))).collect();
    sorted.sort_by_key(|&(rank, route, _)| (rank, route.index()));
    let routes = || sorted.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1));
    let cut = |part: &Part| ranks[part.rank].setting.sizing.cut_transfer(part.request.call.bytes());

    let item = Item { has_transfers: 1, ..Item::default() };
    let head = Transfers { item, routes: routes().count() as u32, strands: 0 };
    let place = list.push(&[head]);
    let mut next_word = (size_of::<Transfers>() + head.routes as usize * size_of::<layout::Route>()) / 8;
    let mut strands = 0;
    for transfers in routes() {
        let (launcher, route) = (&ranks[transfers[0].0], transfers[0].1);
        list.push(&[layout::Route {
            state: launcher.layout.state,
            status: launcher.layout.status,
            links: launcher.layout.state + launcher.route_offset(route) as u64,
            first_strand: strands as u32,
            sends: route.sends.into(),
            transfers: next_word as u32,
            count: transfers.len() as u32,
        }]);
        next_word += transfers.len() * size_of::<Transfer>() / 8;
        strands += transfers.iter().map(|&(.., part)| cut(part).0).max().unwrap_or(0);
    }
    for &(.., part @ Part { request, .. }) in &sorted {
        let (lanes, share_bytes) = cut(part);
        list.push(&[Transfer {
            buffer: request.payload() as u64,
            count: request.call.count as u64,
            share_bytes: share_bytes as u64,
            shape: request.call.shape(),
            element_bytes: request.call.data_type.size() as u16,
            lanes: lanes as u16,
        }]);
    }
    list.at::<Transfers>(place).strands = strands as u32;
    list.end_item(place);
    (place, strands.min(ranks.iter().map(|launcher| launcher.setting.sizing.lanes).max().unwrap_or(1)))
}

impl Launcher {
    /// The address of `bytes` for the copy of an input, which the next such call may use again.
    ///
    /// A graph may still use a smaller area, so each stays until the rank ends. Each is twice the last or more.
    pub fn staging(&mut self, bytes: usize) -> Result<u64> {
        let largest = self.staging.last().map_or(0, Memory::size);
        if largest < bytes {
            self.staging.push(self.gpu.allocate(bytes.max(2 * largest), Coherence::Device)?);
        }
        Ok(self.staging.last().map_or(0, Memory::address))
    }
}
