//! One thread's part in a set-up: it makes the calls of one rank, or of several in groups.

use std::ffi::c_void;
use std::sync::Barrier;
use std::time::Instant;

use convoke::{Communicator, Device, Graph, Group, Request, Stream};

use crate::cases::{Batch, Manner};
use crate::image::Image;
use crate::station::Station;

const REPLAYS: usize = 3;

pub struct Rank {
    pub communicator: Communicator,
    pub station: Station,
}

pub struct Driver<'a> {
    pub ranks: &'a mut [Rank],
    /// For the drivers of this process.
    pub meeting: &'a Barrier,
}

/// A request, and whose it is.
type Entry<'a> = (&'a Communicator, Request, *mut c_void);

impl Driver<'_> {
    pub fn run(&mut self, batches: &[Batch]) {
        for section in batches.chunk_by(|a, b| (a.name, a.manner) == (b.name, b.manner)) {
            let start = Instant::now();
            section.iter().for_each(|batch| self.run_batch(batch));
            if self.ranks[0].communicator.rank() == 0 {
                let calls: usize = section.iter().flat_map(|batch| &batch.groups).map(Vec::len).sum();
                println!(
                    "{} ({:?}): {calls} calls in {:.1?}",
                    section[0].name,
                    section[0].manner,
                    start.elapsed()
                );
            }
        }
    }

    fn run_batch(&mut self, batch: &Batch) {
        let image = |rank: &Rank| Image::new(batch.groups.iter().flatten(), rank.communicator.rank());
        let images: Vec<_> = self.ranks.iter().map(image).collect();
        let mut graphs = Vec::new();
        for replay in 0..if batch.manner == Manner::Graph { REPLAYS } else { 1 } {
            let before: Vec<_> = images.iter().map(|image| image.before(replay)).collect();
            let bases: Vec<_> =
                self.ranks.iter_mut().zip(&before).map(|(rank, bytes)| rank.station.load(bytes)).collect();
            let groups = self.entries(batch, &images, &bases);
            match batch.manner {
                Manner::Plain | Manner::TwoStreams => groups.iter().for_each(|group| make(group)),
                Manner::Background => {
                    let started: Vec<_> = groups.iter().map(|group| gather(group).start().unwrap()).collect();
                    started.into_iter().rev().for_each(|pending| pending.wait().unwrap());
                }
                Manner::Graph => self.replay(&groups, &mut graphs, replay == 0),
            }
            for ((rank, image), before) in self.ranks.iter().zip(&images).zip(before) {
                let after = rank.station.unload(image.len());
                rank.communicator.status().unwrap();
                image.check(replay, before, &after);
            }
        }
    }

    /// Each group's entries, rank after rank.
    fn entries(&self, batch: &Batch, images: &[Image], bases: &[*mut u8]) -> Vec<Vec<Entry<'_>>> {
        let (mut groups, mut first) = (Vec::new(), 0);
        for calls in &batch.groups {
            let mut group = Vec::new();
            for ((rank, image), &base) in self.ranks.iter().zip(images).zip(bases) {
                for index in first..first + calls.len() {
                    let stream = rank.station.raw_stream(if batch.manner == Manner::TwoStreams {
                        index % 2
                    } else {
                        0
                    });
                    group.extend(
                        image
                            .requests(index, base)
                            .into_iter()
                            .map(|request| (&rank.communicator, request, stream)),
                    );
                }
            }
            groups.push(group);
            first += calls.len();
        }
        groups
    }

    /// GPU ranks launch their graphs, which the first replay captures; host ranks make their calls again.
    fn replay(&self, groups: &[Vec<Entry<'_>>], graphs: &mut Vec<Graph>, is_first: bool) {
        let make_where = |on_host: bool| {
            let is_wanted = |entry: &Entry<'_>| (entry.0.device() == Device::Host) == on_host;
            groups
                .iter()
                .for_each(|group| make(&group.iter().copied().filter(is_wanted).collect::<Vec<_>>()));
        };
        let mut streams: Vec<_> =
            self.ranks.iter().filter_map(|rank| rank.station.streams().first()).collect();
        streams.sort_by_key(|stream| stream.as_raw());
        streams.dedup_by_key(|stream| stream.as_raw());
        if is_first {
            *graphs = capture(&streams, &|| make_where(false));
            // Making a graph may wait for running kernels.
            self.meeting.wait();
        }
        graphs.iter().zip(streams).for_each(|(graph, stream)| graph.launch(stream).unwrap());
        make_where(true);
    }
}

/// A graph for each of `streams`, all captured at once.
fn capture(streams: &[&Stream], record: &dyn Fn()) -> Vec<Graph> {
    let Some((last, others)) = streams.split_last() else {
        record();
        return Vec::new();
    };
    let mut graphs = Vec::new();
    let graph = last.capture(|| {
        graphs = capture(others, record);
        Ok(())
    });
    graphs.push(graph.unwrap());
    graphs
}

/// A lone request goes without a group.
fn make(entries: &[Entry<'_>]) {
    match *entries {
        // SAFETY: the buffers lie in the rank's station, which is left alone until its streams are through.
        [(communicator, request, stream)] => unsafe { communicator.submit(request, stream) }.unwrap(),
        _ => gather(entries).run().unwrap(),
    }
}

fn gather(entries: &[Entry<'_>]) -> Group {
    let mut group = Group::new();
    for &(communicator, request, stream) in entries {
        // SAFETY: as in `make`.
        unsafe { group.push(communicator, request, stream) }.unwrap();
    }
    group
}
