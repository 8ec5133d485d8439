//! Programs drawn at random from those that the contract allows, checked against a model.
//!
//! [`generate`] draws a program, and [`hazards`] gives it only those waits that the contract does not imply. So a
//! promise of order that is not kept shows as a wrong result. [`model`] says what must come out, and [`run`] runs
//! one rank's part. The programs grow, so the first that fails is a short one. `CONVOKE_TEST_SEED` picks others.

mod generate;
mod hazards;
mod model;
mod run;

use std::{env, fmt};

use crate::job::{Job, Site, at_both_sites};
use crate::random::Random;

const RANKS: usize = 3;
const STREAMS: usize = 3;
/// Each communicator's ranks, in its own order.
const MEMBERS: [&[usize]; 3] = [&[0, 1, 2], &[2, 1, 0], &[0, 2]];

at_both_sites!(hold_on_processes, hold_through_host_memory, hold_across_hosts);

fn hold_on_processes(site: Site) {
    check(site.job(RANKS), "processes", 24);
}

fn hold_through_host_memory(site: Site) {
    check(site.job(RANKS).with("NCCL_P2P_DISABLE", 1), "host memory", 8);
}

fn hold_across_hosts(site: Site) {
    check(site.job(RANKS).across_hosts(), "hosts", 8);
}

/// On one real GPU, threads would share its hardware queues in ways that a test cannot choose.
#[test]
fn hold_on_threads() {
    check(Site::StandIn.job(RANKS).threads(RANKS), "threads", 12);
}

/// `CONVOKE_TEST_STRESS` gives another number of programs.
fn check(job: Job, name: &str, programs: usize) {
    let seed = env::var("CONVOKE_TEST_SEED").map_or(0u64, |seed| seed.parse().unwrap());
    let programs = env::var("CONVOKE_TEST_STRESS").map_or(programs, |programs| programs.parse().unwrap());
    let draw = |index| generate::program(Random::new((seed, name, index)), 2 + 16 * index / programs);
    job.run(|me| run::all(me, &(0..programs).map(draw).collect::<Vec<_>>()));
}

/// One rank's part of a program.
#[derive(Default)]
struct Part {
    /// Each has a block for every rank, of this many words.
    buffers: Vec<usize>,
    steps: Vec<Step>,
    /// What the buffers hold in the end, as seen from stream 0.
    expected: Vec<model::Contents>,
}

/// Streams, buffers, graphs and events go by their numbers.
#[derive(Clone, Debug)]
enum Step {
    /// One call alone is made without a group, if `is_bare`.
    Group {
        calls: Vec<Call>,
        is_bare: bool,
    },
    /// Calls on other streams than the first are forked from the capture, and joined again.
    Capture {
        graph: usize,
        groups: Vec<Vec<Call>>,
    },
    Replay {
        graph: usize,
        stream: usize,
    },
    DestroyGraph(usize),
    Fill {
        buffer: usize,
        byte: u8,
        stream: usize,
    },
    Delay {
        stream: usize,
    },
    /// Destroys the stream, and makes another, which may get its handle.
    Renew {
        stream: usize,
    },
    Record {
        event: usize,
        stream: usize,
    },
    Wait {
        event: usize,
        stream: usize,
    },
}

#[derive(Clone, Copy)]
struct Call {
    kind: Kind,
    comm: usize,
    stream: usize,
    /// A send has no output, and a receive no input.
    input: Option<usize>,
    output: Option<usize>,
}

/// Roots and peers are ranks of the communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Broadcast(usize),
    Reduce(usize),
    Send(usize),
    Receive(usize),
}

impl Kind {
    fn is_transfer(self) -> bool {
        matches!(self, Self::Send(_) | Self::Receive(_))
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [input, output] =
            [self.input, self.output].map(|buffer| buffer.map_or("-".into(), |it| it.to_string()));
        write!(f, "{:?} of comm {} on stream {}: {input} > {output}", self.kind, self.comm, self.stream)
    }
}
