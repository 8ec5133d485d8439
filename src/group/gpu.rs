//! The launches of a group's GPU ranks.
//!
//! A kernel holds its stream until its peers have come. So calls that wait for each other, and that the
//! group has put on one stream, must share a kernel.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::MutexGuard;

use super::Entry;
use crate::communicator::{Executor, Rank};
use crate::device::Device;
use crate::device::gpu::RawStream;
use crate::error::Result;
use crate::executor::gpu::{Launcher, launch_collectives, launch_transfers};

/// Launches the GPU ranks' calls among `entries`. An error fails all of those ranks, since some of their
/// calls may be waiting for others that never came.
///
/// # Safety
/// The entries have been checked, their routes opened, and their buffers stay valid until they have run.
pub(super) unsafe fn launch(entries: &[Entry]) -> Result<()> {
    let on_gpus = || entries.iter().filter(|entry| entry.rank.device != Device::Host);
    let (transfers, collectives): (Vec<Call<'_>>, Vec<Call<'_>>) = entries
        .chunk_by(|_, next| next.request.route.is_some_and(|route| route.internal))
        .filter(|call| call[0].rank.device != Device::Host)
        .partition(|call| call[0].request.route.is_some());
    let launch_all = || {
        for mut batch in fuse(collectives) {
            batch.sort_by_key(|call| Arc::as_ptr(&call[0].rank));
            let mut ranks: Vec<_> =
                batch.iter().filter_map(|call| Some((lock(&call[0].rank)?, &call[0].request))).collect();
            // SAFETY: passed on from the caller.
            unsafe { launch_collectives(&mut ranks, batch[0][0].stream) }?;
            drop(ranks);
            let internal: Vec<_> = batch.iter().flat_map(|call| &call[1..]).collect();
            if !internal.is_empty() {
                // SAFETY: as above.
                unsafe { launch_together(&internal) }?;
            }
        }
        let batches = connected(transfers.into_iter().flatten());
        // SAFETY: as above.
        batches.iter().try_for_each(|batch| unsafe { launch_together(batch) })
    };
    launch_all()
        .inspect_err(|error| on_gpus().for_each(|entry| drop(entry.rank.health().fail(error.clone()))))
}

/// A call's entry, followed by those of the internal transfers that it may have.
type Call<'a> = &'a [Entry];

type Queue = (Device, RawStream);

fn queue(entry: &Entry) -> Queue {
    (entry.rank.device, entry.stream)
}

/// Batches of collectives, in the order of launch. A batch is one call of each rank of one communicator on
/// one stream.
///
/// Streams take turns, so that no driver's queue fills up with kernels whose peers are yet to be launched.
fn fuse(calls: Vec<Call<'_>>) -> Vec<Vec<Call<'_>>> {
    let entries: Vec<_> = calls.iter().map(|call| &call[0]).collect();
    let mut by_rank: HashMap<_, VecDeque<usize>> = HashMap::new();
    for (index, entry) in entries.iter().enumerate() {
        by_rank.entry(Arc::as_ptr(&entry.rank)).or_default().push_back(index);
    }
    let (mut stream_turns, mut rank_turns) = (HashMap::new(), HashMap::new());
    let mut batches = Vec::new();
    while let Some(first) = by_rank.values().filter_map(VecDeque::front).min().map(|&index| entries[index]) {
        let joins =
            |entry: &Entry| entry.rank.identity == first.rank.identity && queue(entry) == queue(first);
        let heads =
            by_rank.values_mut().filter(|left| left.front().is_some_and(|&index| joins(entries[index])));
        let batch: Vec<_> = heads.filter_map(VecDeque::pop_front).map(|index| calls[index]).collect();
        let earlier = batch.iter().filter_map(|call| rank_turns.get(&Arc::as_ptr(&call[0].rank)));
        let turn = earlier.chain(stream_turns.get(&queue(first))).max().map_or(0, |turn| turn + 1);
        stream_turns.insert(queue(first), turn);
        rank_turns.extend(batch.iter().map(|call| (Arc::as_ptr(&call[0].rank), turn)));
        batches.push((turn, batch));
    }
    batches.sort_by_key(|(turn, _)| *turn);
    batches.into_iter().map(|(_, batch)| batch).collect()
}

/// Transfers that are tied to each other by a rank or a stream. Each rank's keep their order.
fn connected<'a>(entries: impl Iterator<Item = &'a Entry>) -> Vec<Vec<&'a Entry>> {
    let mut batches: Vec<Vec<&Entry>> = Vec::new();
    for entry in entries {
        let is_tied = |batch: &mut Vec<&Entry>| {
            batch.iter().any(|other| Arc::ptr_eq(&other.rank, &entry.rank) || queue(other) == queue(entry))
        };
        let mut merged = batches.extract_if(.., is_tied).reduce(|a, b| [a, b].concat()).unwrap_or_default();
        merged.push(entry);
        batches.push(merged);
    }
    batches
}

/// # Safety
/// As for [`launch`].
unsafe fn launch_together(batch: &[&Entry]) -> Result<()> {
    let mut ranks: Vec<_> = batch.iter().map(|entry| &entry.rank).collect();
    ranks.sort_by_key(|rank| Arc::as_ptr(rank));
    ranks.dedup_by_key(|rank| Arc::as_ptr(rank));
    let mut streams = Vec::new();
    let mut transfers = Vec::new();
    for entry in batch {
        if !streams.contains(&entry.stream) {
            streams.push(entry.stream);
        }
        let index = ranks.partition_point(|rank| Arc::as_ptr(rank) < Arc::as_ptr(&entry.rank));
        transfers.extend(entry.request.route.map(|route| (index, route, &entry.request)));
    }
    let mut launchers: Vec<_> = ranks.into_iter().filter_map(|rank| lock(rank)).collect();
    // SAFETY: passed on from the caller.
    unsafe { launch_transfers(&mut launchers, &mut transfers, &streams) }
}

/// Whoever needs several of these takes them in order of address.
fn lock(rank: &Rank) -> Option<MutexGuard<'_, Launcher>> {
    match &rank.executor {
        Executor::Gpu(launcher) => Some(launcher.lock()),
        Executor::Host(_) => None,
    }
}
