//! The order that the contract promises one rank, and the waits that its program needs beyond that.
//!
//! - Work follows all earlier work of its stream.
//! - A call follows all earlier calls of its communicator, eager or replayed, on any stream.
//! - A group follows the earlier work of all its streams, and all of them then follow the whole group.

use std::collections::{BTreeSet, HashMap};

use super::{Call, MEMBERS, STREAMS, Step};

/// Pieces of work, by number.
type Known = BTreeSet<usize>;

/// A buffer, and whether it is written.
type Access = (usize, bool);

#[derive(Default)]
struct Tracker {
    steps: Vec<Step>,
    /// What is sure to have ended when the next work of a stream or a communicator starts.
    streams: [Known; STREAMS],
    comms: [Known; MEMBERS.len()],
    /// For each piece of work: the step that launched it, whose number its event has, and what it touches.
    works: Vec<(usize, Vec<Access>)>,
    /// What has ended once a step's event has.
    events: HashMap<usize, Known>,
    graphs: HashMap<usize, Vec<Vec<Call>>>,
}

/// `steps` with the waits that they need, and with those that let stream 0 read all `buffers` in the end.
pub fn add_waits(steps: Vec<Step>, buffers: usize) -> Vec<Step> {
    let mut tracker = Tracker::default();
    let end = steps.len();
    steps.into_iter().enumerate().for_each(|(number, step)| tracker.take(number, step));
    tracker.launch(end, &[0], &[(None, (0..buffers).map(|buffer| (buffer, false)).collect())]);

    let awaited = |step: &Step| if let Step::Wait { event, .. } = step { Some(*event) } else { None };
    let awaited: Known = tracker.steps.iter().filter_map(awaited).collect();
    tracker.steps.retain(|step| !matches!(step, Step::Record { event, .. } if !awaited.contains(event)));
    tracker.steps
}

/// Whether two calls must not run side by side.
pub fn conflict(a: &Call, b: &Call) -> bool {
    clash(&accesses(a), &accesses(b))
}

impl Tracker {
    fn take(&mut self, number: usize, step: Step) {
        let works =
            |calls: &[Call]| calls.iter().map(|call| (Some(call.comm), accesses(call))).collect::<Vec<_>>();
        let stream = match step {
            Step::Group { ref calls, .. } => {
                let streams: Vec<_> = calls.iter().map(|call| call.stream).collect();
                self.launch(number, &streams, &works(calls));
                Some(streams[number % streams.len()])
            }
            Step::Replay { graph, stream } => {
                self.graphs[&graph]
                    .clone()
                    .iter()
                    .for_each(|calls| self.launch(number, &[stream], &works(calls)));
                Some(stream)
            }
            Step::Fill { buffer, stream, .. } => {
                self.launch(number, &[stream], &[(None, vec![(buffer, true)])]);
                Some(stream)
            }
            Step::Capture { graph, ref groups } => self.graphs.insert(graph, groups.clone()).and(None),
            Step::Renew { stream } => {
                self.streams[stream].clear();
                None
            }
            _ => None,
        };
        self.steps.push(step);
        if let Some(stream) = stream {
            self.events.insert(number, self.streams[stream].clone());
            self.steps.push(Step::Record { event: number, stream });
        }
    }

    /// Notes work that starts together on `streams`, each piece with its communicator if it has one.
    fn launch(&mut self, step: usize, streams: &[usize], works: &[(Option<usize>, Vec<Access>)]) {
        let mut before: Known = streams.iter().flat_map(|&stream| &self.streams[stream]).copied().collect();
        for (comm, touched) in works {
            for (earlier, (event, accesses)) in self.works.iter().enumerate().rev() {
                let is_known =
                    before.contains(&earlier) || comm.is_some_and(|comm| self.comms[comm].contains(&earlier));
                if !is_known && clash(accesses, touched) {
                    before.extend(&self.events[event]);
                    self.steps.push(Step::Wait { event: *event, stream: streams[earlier % streams.len()] });
                }
            }
        }
        let mut after = before.clone();
        for (comm, touched) in works {
            after.insert(self.works.len());
            if let Some(known) = comm.map(|comm| &mut self.comms[comm]) {
                known.extend(before.iter().chain([&self.works.len()]));
                after.extend(&*known);
            }
            self.works.push((step, touched.clone()));
        }
        streams.iter().for_each(|&stream| self.streams[stream] = after.clone());
    }
}

fn accesses(call: &Call) -> Vec<Access> {
    call.input
        .map(|input| (input, false))
        .into_iter()
        .chain(call.output.map(|output| (output, true)))
        .collect()
}

fn clash(a: &[Access], b: &[Access]) -> bool {
    a.iter().any(|&(buffer, writes)| b.iter().any(|other| other.0 == buffer && (writes || other.1)))
}
