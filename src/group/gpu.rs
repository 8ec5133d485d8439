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
    let launch_stage = |stage: Vec<&Entry>| {
        let (transfers, collectives) = stage.into_iter().partition(|entry| entry.request.route.is_some());
        for mut batch in fuse(collectives) {
            batch.sort_by_key(|entry| Arc::as_ptr(&entry.rank));
            let mut ranks: Vec<_> =
                batch.iter().filter_map(|entry| Some((lock(&entry.rank)?, &entry.request))).collect();
            // SAFETY: passed on from the caller.
            unsafe { launch_collectives(&mut ranks, batch[0].stream) }?;
        }
        // SAFETY: as above.
        connected(transfers).iter().try_for_each(|batch| unsafe { launch_together(batch) })
    };
    stages(on_gpus())
        .into_iter()
        .try_for_each(launch_stage)
        .inspect_err(|error| on_gpus().for_each(|entry| drop(entry.rank.health().fail(error.clone()))))
}

/// The entries in stages, of which each is launched as its collectives and then its transfers.
///
/// A rank's stage ends with the internal transfers of a collective, so that the next one follows them. The user's
/// own transfers may wait for anything, and are in the last.
fn stages<'a>(entries: impl Iterator<Item = &'a Entry>) -> Vec<Vec<&'a Entry>> {
    let (mut stages, mut last) = (vec![Vec::new()], Vec::new());
    // For each rank that has had internal transfers: its stage, and that of its next collective.
    let mut places = HashMap::new();
    for entry in entries {
        let rank = Arc::as_ptr(&entry.rank);
        let stage = match entry.request.route {
            Some(route) if !route.internal => {
                last.push(entry);
                continue;
            }
            Some(_) => {
                let (stage, next) = places.entry(rank).or_insert((0, 0));
                *next = *stage + 1;
                *stage
            }
            None => places.get_mut(&rank).map_or(0, |(stage, next)| {
                *stage = *next;
                *stage
            }),
        };
        stages.resize_with(stages.len().max(stage + 1), Vec::new);
        stages[stage].push(entry);
    }
    stages.last_mut().into_iter().for_each(|stage| stage.append(&mut last));
    stages
}

type Queue = (Device, RawStream);

fn queue(entry: &Entry) -> Queue {
    (entry.rank.device, entry.stream)
}

/// Batches of collectives, in the order of launch. A batch is one call of each rank of one communicator on
/// one stream.
///
/// Streams take turns, so that no driver's queue fills up with kernels whose peers are yet to be launched.
fn fuse(entries: Vec<&Entry>) -> Vec<Vec<&Entry>> {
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
            by_rank.values_mut().filter(|calls| calls.front().is_some_and(|&index| joins(entries[index])));
        let batch: Vec<_> = heads.filter_map(VecDeque::pop_front).map(|index| entries[index]).collect();
        let earlier = batch.iter().filter_map(|entry| rank_turns.get(&Arc::as_ptr(&entry.rank)));
        let turn = earlier.chain(stream_turns.get(&queue(first))).max().map_or(0, |turn| turn + 1);
        stream_turns.insert(queue(first), turn);
        rank_turns.extend(batch.iter().map(|entry| (Arc::as_ptr(&entry.rank), turn)));
        batches.push((turn, batch));
    }
    batches.sort_by_key(|(turn, _)| *turn);
    batches.into_iter().map(|(_, batch)| batch).collect()
}

/// Transfers that are tied to each other by a rank or a stream. Each rank's keep their order.
fn connected(entries: Vec<&Entry>) -> Vec<Vec<&Entry>> {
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
