//! Runs one rank's parts of programs, and compares its buffers with the model's.

use std::collections::{BTreeSet, HashMap};
use std::ffi::c_int;
use std::time::Duration;

use super::model::{self, Contents};
use super::{Call, Kind, MEMBERS, Part, RANKS, STREAMS, Step};
use crate::nccl::*;
use crate::rank::Rank;
use crate::runtime::{Stream, Words};

const DELAY: Duration = Duration::from_millis(15);

struct Runner<'a> {
    me: &'a Rank,
    comms: [Comm; MEMBERS.len()],
    streams: [Stream; STREAMS],
    /// Each one's start, and the words in each of its blocks.
    buffers: Vec<(Words, usize)>,
}

pub fn all(me: &Rank, programs: &[[Part; RANKS]]) {
    let world = me.join();
    let comms = MEMBERS.map(|members| {
        let place = members.iter().position(|&rank| rank == me.rank);
        if members == MEMBERS[0] { world } else { world.split(place.is_some(), place.unwrap_or(0) as c_int) }
    });
    let parts = || programs.iter().map(|program| &program[me.rank]);
    let memory =
        Words::allocate(parts().map(|part| RANKS * part.buffers.iter().sum::<usize>()).max().unwrap());
    let mut runner =
        Runner { me, comms, streams: [(); STREAMS].map(|()| Stream::new()), buffers: Vec::new() };
    for (number, part) in parts().enumerate() {
        let place = |next: &mut Words, &count| Some((std::mem::replace(next, next.at(RANKS * count)), count));
        runner.buffers = part.buffers.iter().scan(memory, place).collect();
        let faults = runner.run(part);
        if !faults.is_empty() {
            eprintln!("program {number} went wrong on rank {}: {}", me.rank, faults.join("; "));
            for (rank, part) in programs[number].iter().enumerate() {
                eprintln!("rank {rank}, with blocks of {:?}:", part.buffers);
                part.steps.iter().for_each(|step| eprintln!("    {step:?}"));
            }
            panic!("program {number} went wrong");
        }
    }
}

impl Runner<'_> {
    /// Gives what went wrong.
    fn run(&mut self, part: &Part) -> Vec<String> {
        for (buffer, &(start, count)) in self.buffers.iter().enumerate().filter(|(_, (_, count))| *count > 0)
        {
            self.me.stream.write(start, &words(model::initial(self.me.rank, buffer), count));
        }
        let (mut graphs, mut events) = (HashMap::new(), HashMap::new());
        for step in &part.steps {
            match *step {
                Step::Group { ref calls, is_bare: true } => {
                    self.call(&calls[0], self.streams[calls[0].stream])
                }
                Step::Group { ref calls, .. } => self.group(calls, self.streams),
                Step::Capture { graph, ref groups } => {
                    graphs.insert(
                        graph,
                        self.me.capture(|| groups.iter().for_each(|calls| self.captured(calls))),
                    );
                }
                Step::Replay { graph, stream } => self.streams[stream].replay(&graphs[&graph]),
                Step::DestroyGraph(graph) => drop(graphs.remove(&graph)),
                Step::Fill { buffer, byte, stream } => {
                    let (start, count) = self.buffers[buffer];
                    self.streams[stream].fill(start, byte, RANKS * count);
                }
                Step::Delay { stream } => self.me.delay(self.streams[stream], DELAY),
                Step::Renew { stream } => {
                    self.streams[stream].destroy();
                    self.streams[stream] = Stream::new();
                }
                Step::Record { event, stream } => drop(events.insert(event, self.streams[stream].record())),
                Step::Wait { event, stream } => self.streams[stream].wait_for(&events[&event]),
            }
        }
        let mut faults = Vec::new();
        for (buffer, (&(start, count), &expected)) in self.buffers.iter().zip(&part.expected).enumerate() {
            if count > 0 && self.streams[0].read(start, RANKS * count) != words(expected, count) {
                faults.push(format!("buffer {buffer} is wrong"));
            }
        }
        // What is left only reads. The next program may write that memory once every communicator is through.
        for comm in self.comms.into_iter().filter(|&comm| comm != Comm::NULL) {
            faults.extend(comm.failure());
            if faults.is_empty() {
                comm.sum(Words::NULL, Words::NULL, 0, self.me.stream);
            }
        }
        self.me.stream.synchronize();
        faults
    }

    /// The first call's stream stands for the one that is being captured.
    fn captured(&self, calls: &[Call]) {
        let (origin, mut streams) = (self.me.stream, self.streams);
        streams[calls[0].stream] = origin;
        let forks: BTreeSet<_> =
            calls.iter().map(|call| call.stream).filter(|&it| it != calls[0].stream).collect();
        forks.iter().for_each(|&fork| streams[fork].follow(origin));
        self.group(calls, streams);
        forks.iter().for_each(|&fork| origin.follow(streams[fork]));
    }

    fn group(&self, calls: &[Call], streams: [Stream; STREAMS]) {
        group(|| calls.iter().for_each(|call| self.call(call, streams[call.stream])));
    }

    fn call(&self, call: &Call, stream: Stream) {
        let [input, output] =
            [call.input, call.output].map(|it| it.map_or(Words::NULL, |it| self.buffers[it].0));
        let (comm, count) = (self.comms[call.comm], self.buffers[call.input.or(call.output).unwrap()].1);
        match call.kind {
            Kind::AllReduce => comm.sum(input, output, RANKS * count, stream),
            Kind::AllGather => ncclAllGather(input, output, count, UINT32, comm, stream).ok(),
            Kind::ReduceScatter => ncclReduceScatter(input, output, count, UINT32, SUM, comm, stream).ok(),
            Kind::AllToAll => ncclAlltoAll(input, output, count, UINT32, comm, stream).ok(),
            Kind::Broadcast(root) => {
                ncclBroadcast(input, output, count, UINT32, root as c_int, comm, stream).ok()
            }
            Kind::Reduce(root) => {
                ncclReduce(input, output, count, UINT32, SUM, root as c_int, comm, stream).ok()
            }
            Kind::Send(peer) => comm.send(input, count, peer, stream),
            Kind::Receive(peer) => comm.receive(output, count, peer, stream),
        }
    }
}

fn words(contents: Contents, count: usize) -> Vec<u32> {
    let mut words = Vec::new();
    contents.iter().for_each(|block| block.append(count, &mut words));
    words
}
