//! The launches of a group's GPU ranks.
//!
//! All that a group has for one GPU goes to one of its streams there, which first waits for the others and which
//! they then wait for. So calls keep their order across communicators, and need only one hardware queue.

use std::ptr;

use super::Entry;
use super::stages::{Stage, Stages, lock};
use crate::communicator::Rank;
use crate::device::Device;
use crate::device::gpu::RawStream;
use crate::error::Result;
use crate::executor::gpu::{self, Part, Target};

/// The calls for one GPU, outside a capture or within the same one.
struct Queue<'a> {
    device: Device,
    capture: Option<u64>,
    streams: Vec<RawStream>,
    ranks: Vec<&'a Rank>,
    collectives: Vec<Placed>,
    transfers: Vec<Part>,
}

/// A rank's part in a collective, or one of that collective's internal transfers.
struct Placed {
    /// The collective's place in the whole group.
    place: usize,
    /// How many of the queue's `transfers` were made before it.
    transfers_before: usize,
    part: Part,
}

/// Numbers a group's collectives. Each has its place from the first rank that made it, so that all GPUs get the same
/// order. A group has few ranks.
#[derive(Default)]
struct Places<'a> {
    /// Each rank, and how many collectives it has made.
    made: Vec<(&'a Rank, usize)>,
    /// Each communicator's identity, and the places of its collectives.
    given: Vec<(u64, Vec<usize>)>,
    count: usize,
}

impl<'a> Places<'a> {
    /// The place of the rank's next collective.
    fn next(&mut self, rank: &'a Rank) -> usize {
        let identity = rank.setting.identity;
        let (_, made) = find_or_push(&mut self.made, |(known, _)| ptr::eq(*known, rank), (rank, 0));
        let (_, given) =
            find_or_push(&mut self.given, |(known, _)| *known == identity, (identity, Vec::new()));
        if given.len() == *made {
            given.push(self.count);
            self.count += 1;
        }
        *made += 1;
        given[*made - 1]
    }
}

fn find_or_push<T>(items: &mut Vec<T>, is_it: impl Fn(&T) -> bool, new: T) -> &mut T {
    let index = index_of(items, is_it, new);
    &mut items[index]
}

/// Adds the `new` item if none `is_it`.
fn index_of<T>(items: &mut Vec<T>, is_it: impl Fn(&T) -> bool, new: T) -> usize {
    items.iter().position(is_it).unwrap_or_else(|| {
        items.push(new);
        items.len() - 1
    })
}

/// Launches the GPU ranks' calls among `entries`. An error fails all of those ranks, since some of their
/// calls may be waiting for others that never came.
///
/// # Safety
/// The entries have been checked, their routes opened, and their buffers stay valid until they have run.
pub(super) unsafe fn launch(entries: &[Entry]) -> Result<()> {
    let on_gpus = || entries.iter().filter(|entry| entry.rank.device != Device::Host);
    let launch_all = || {
        let mut queues = sort_into_queues(on_gpus())?;
        let mut stages = queues.iter_mut().map(Queue::stages).collect::<Result<Vec<_>>>()?;
        queues.iter().try_for_each(|queue| queue.join(|first, other| (other, first)))?;
        // Queues take turns, so that no driver's fills up with kernels whose peers are yet to be launched.
        for turn in 0..stages.iter().map(Vec::len).max().unwrap_or(0) {
            for (queue, stage) in
                queues.iter().zip(&mut stages).filter_map(|(queue, all)| Some((queue, all.get_mut(turn)?)))
            {
                // SAFETY: the stages have no conflicts within them; the rest is the caller's word.
                unsafe { queue.launch(stage) }?;
            }
        }
        queues.iter().try_for_each(|queue| queue.join(|first, other| (first, other)))
    };
    launch_all()
        .inspect_err(|error| on_gpus().for_each(|entry| drop(entry.rank.health().fail(error.clone()))))
}

fn sort_into_queues<'a>(entries: impl Iterator<Item = &'a Entry>) -> Result<Vec<Queue<'a>>> {
    let mut queues: Vec<Queue> = Vec::new();
    let (mut places, mut place) = (Places::default(), 0);
    for Entry { rank, request, stream } in entries {
        let queue = queue_for(&mut queues, rank, *stream)?;
        let part = Part {
            rank: index_of(&mut queue.ranks, |known| ptr::eq(*known, &**rank), rank),
            request: *request,
            repeats: 0,
        };
        if request.route.is_some_and(|route| !route.internal) {
            queue.transfers.push(part);
            continue;
        }
        // Internal transfers follow their collective.
        if request.route.is_none() {
            place = places.next(rank);
        }
        queue.collectives.push(Placed { place, transfers_before: queue.transfers.len(), part });
    }
    Ok(queues)
}

fn queue_for<'q, 'a>(
    queues: &'q mut Vec<Queue<'a>>,
    rank: &Rank,
    stream: RawStream,
) -> Result<&'q mut Queue<'a>> {
    let device = rank.device;
    if let Some(index) =
        queues.iter().position(|queue| queue.device == device && queue.streams.contains(&stream))
    {
        return Ok(&mut queues[index]);
    }
    let capture = lock(rank).map_or(Ok(None), |launcher| launcher.gpu().capture(stream))?;
    let index = queues.iter().position(|queue| (queue.device, queue.capture) == (device, capture));
    let index = index.unwrap_or_else(|| {
        let (streams, ranks, collectives, transfers) = Default::default();
        queues.push(Queue { device, capture, streams, ranks, collectives, transfers });
        queues.len() - 1
    });
    queues[index].streams.push(stream);
    Ok(&mut queues[index])
}

impl Queue<'_> {
    fn stages(&mut self) -> Result<Vec<Stage>> {
        let mut stages =
            Stages::new(&self.ranks, std::mem::take(&mut self.transfers), self.collectives.len());
        self.collectives.sort_by_key(|placed| placed.place);
        let mut parts = Vec::new();
        for collective in self.collectives.chunk_by(|a, b| a.place == b.place) {
            let all = collective.iter().map(|placed| placed.part);
            parts.clear();
            parts.extend(all.clone().filter(|part| part.request.route.is_none()));
            let transfers = all.filter(|part| part.request.route.is_some()).collect();
            stages.add(&parts, transfers, collective[0].transfers_before)?;
        }
        Ok(stages.finish())
    }

    /// Orders the first stream and each other one, as `order` gives the earlier and the later.
    fn join(&self, order: impl Fn(RawStream, RawStream) -> (RawStream, RawStream)) -> Result<()> {
        self.streams[1..].iter().try_for_each(|&other| {
            let (earlier, later) = order(self.streams[0], other);
            lock(self.ranks[0]).map_or(Ok(()), |launcher| launcher.order.join(earlier, later))
        })
    }

    /// Renumbers the stage's parts by the ranks that it uses, and launches them.
    ///
    /// # Safety
    /// As for [`gpu::launch`].
    unsafe fn launch(&self, stage: &mut Stage) -> Result<()> {
        let Stage { calls, transfers } = stage;
        let mut used = Vec::new();
        for part in calls.iter().chain(&*transfers) {
            if !used.contains(&part.rank) {
                used.push(part.rank);
            }
        }
        used.sort_unstable_by_key(|&index| ptr::from_ref(self.ranks[index]));
        for part in calls.iter_mut().chain(&mut *transfers) {
            part.rank = used.iter().take_while(|&&index| index != part.rank).count();
        }
        let mut launchers: Vec<_> = used.iter().filter_map(|&index| lock(self.ranks[index])).collect();
        let target = Target { stream: self.streams[0], capture: self.capture };
        // SAFETY: passed on from the caller.
        unsafe { gpu::launch(&mut launchers, calls, transfers, target) }
    }
}
