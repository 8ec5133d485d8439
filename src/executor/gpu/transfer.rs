//! The launch of a group's sends and receives, which one kernel moves side by side.

use std::ops::DerefMut;

use super::Launcher;
use super::layout::{MAX_TRANSFERS, Packer, Transfer, Transfers};
use crate::device::gpu::{Kernel, RawStream};
use crate::error::Result;
use crate::request::{Request, Route};

/// A send or a receive, with the index of its rank.
type Entry<'a> = (usize, Route, &'a Request);

/// Launches `entries` on the first of `streams`, after what is on the others and before what follows there.
///
/// # Safety
/// The requests have been checked, their routes added, and their buffers stay valid until they have run.
pub(crate) unsafe fn launch_transfers<L: DerefMut<Target = Launcher>>(
    ranks: &mut [L],
    entries: &mut [Entry<'_>],
    streams: &[RawStream],
) -> Result<()> {
    let (stream, others) = (streams[0], &streams[1..]);
    others.iter().try_for_each(|&other| ranks[0].order.join(other, stream))?;
    let capture = ranks[0].gpu.capture(stream)?;

    // Beyond one launch's room, launches must go in an order that all ranks share: that of the distance
    // from sender to receiver, and then of the place on the route. Equals are never parted.
    let mut batches = vec![entries.len()];
    if entries.len() > MAX_TRANSFERS {
        batches = sort_into_batches(ranks, entries);
    }
    let mut rest = &entries[..];
    for len in batches {
        let batch;
        (batch, rest) = rest.split_at(len);
        launch(ranks, batch, stream, capture)?;
    }
    others.iter().try_for_each(|&other| ranks[0].order.join(stream, other))
}

fn launch<L: DerefMut<Target = Launcher>>(
    ranks: &mut [L],
    batch: &[Entry<'_>],
    stream: RawStream,
    capture: Option<u64>,
) -> Result<()> {
    let lanes =
        |&(rank, _, request): &Entry<'_>| ranks[rank].setting.sizing.cut_transfer(request.call.bytes()).0;
    let allowed = ranks.iter().map(|launcher| launcher.setting.sizing.lanes).max().unwrap_or(1);
    let blocks = batch.iter().map(lanes).sum::<usize>().min(allowed);
    let threads = ranks[0].gpu.max_threads(Kernel::Transfer);

    let mut packer = Packer::new();
    packer.push(&[Transfers {
        count: batch.len() as u32,
        blocks: blocks as u32,
        threads,
        counted: capture.is_none().into(),
    }]);
    let (mut first_blocks, mut next_block) = ([0; MAX_TRANSFERS], 0);
    for (index, entry @ &(rank, route, request)) in batch.iter().enumerate() {
        // A route's lanes stay on the same blocks, which keep its transfers in order.
        let earlier = batch[..index].iter().position(|&(other, same, _)| (other, same) == (rank, route));
        first_blocks[index] = earlier.map_or(next_block % blocks, |earlier| first_blocks[earlier]);
        next_block += lanes(entry);
        let launcher = &ranks[rank];
        packer.push(&[Transfer {
            state: launcher.state.address(),
            status: launcher.status,
            links: launcher.state.address() + launcher.route_offset(route) as u64,
            buffer: request.payload() as u64,
            count: request.call.count as u64,
            shape: request.call.shape(),
            element_bytes: request.call.data_type.size() as u8,
            sends: route.sends.into(),
            lanes: lanes(entry) as u8,
            first_block: first_blocks[index] as u8,
        }]);
    }
    for (rank, launcher) in ranks.iter_mut().enumerate() {
        let own = || batch.iter().filter(|entry| entry.0 == rank).map(|entry| entry.2);
        let lanes =
            own().map(|request| launcher.setting.sizing.cut_transfer(request.call.bytes()).0 as u32).sum();
        launcher.approach(stream, capture, lanes)?;
        own().for_each(|request| launcher.uses(request));
    }
    ranks[0].gpu.launch(Kernel::Transfer, blocks as u32, threads, &packer.arguments, packer.used, stream)?;
    ranks.iter_mut().map(|launcher| launcher.order.after()).fold(Ok(()), Result::and)
}

/// Sorts `entries`, and returns the lengths of the batches.
fn sort_into_batches<L: DerefMut<Target = Launcher>>(ranks: &[L], entries: &mut [Entry<'_>]) -> Vec<usize> {
    let mut places = std::collections::HashMap::new();
    let keyed = entries.iter().map(|&entry @ (rank, route, _)| {
        let setting = &ranks[rank].setting;
        let (from, to) = if route.sends { (setting.rank, route.peer) } else { (route.peer, setting.rank) };
        let distance = (to + setting.topology.ranks() - from) % setting.topology.ranks();
        let place = places.entry((rank, route.index())).and_modify(|place| *place += 1).or_insert(0);
        ((distance, route.internal, *place), entry)
    });
    let mut keyed: Vec<_> = keyed.collect();
    keyed.sort_by_key(|&(key, _)| key);
    entries.iter_mut().zip(&keyed).for_each(|(entry, &(_, sorted))| *entry = sorted);

    let mut batches: Vec<usize> = Vec::new();
    for equals in keyed.chunk_by(|a, b| a.0 == b.0).flat_map(|equals| equals.chunks(MAX_TRANSFERS)) {
        match batches.last_mut() {
            Some(last) if *last + equals.len() <= MAX_TRANSFERS => *last += equals.len(),
            _ => batches.push(equals.len()),
        }
    }
    batches
}
