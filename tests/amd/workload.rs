//! Calls that use every link of a communicator, on the flagged wire and in slots, and check their results.

use std::thread;

use convoke::{Communicator, DataType, DeviceBuffer, Group, Op, Request, Stream};

/// Elements for the flagged wire, and for slots. Neither is a whole number of packs.
const SMALL: usize = 7;
pub const LARGE: usize = 150_001;

/// Runs the workload on each of `ranks`, with a thread and a stream for each.
pub fn run_all(ranks: &[Communicator]) {
    thread::scope(|scope| {
        for rank in ranks {
            scope.spawn(|| run(rank, &Stream::new(rank.device()).unwrap()));
        }
    });
}

pub fn run(communicator: &Communicator, stream: &Stream) {
    let (rank, ranks) = (communicator.rank(), communicator.ranks());
    for count in [SMALL, LARGE] {
        Queued::all_reduce(communicator, stream, count).check();

        let block = count.div_ceil(ranks);
        let expected = (0..ranks).flat_map(|peer| (0..block).map(move |i| value(peer, i))).collect();
        let gather = |input, output| vec![Request::all_gather(input, output, block, DataType::U32)];
        Queued::new(communicator, stream, block, expected, gather).check();

        let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
        let pass_on = |input, output| {
            let receive = Request::receive(output, count, DataType::U32, previous);
            vec![Request::send(input, count, DataType::U32, next), receive]
        };
        let expected = (0..count).map(|i| value(previous, i)).collect();
        Queued::new(communicator, stream, count, expected, pass_on).check();
    }
}

/// Calls on a stream, and the result that they must have.
pub struct Queued<'a> {
    communicator: &'a Communicator,
    stream: &'a Stream,
    _input: DeviceBuffer<u32>,
    output: DeviceBuffer<u32>,
    expected: Vec<u32>,
}

impl<'a> Queued<'a> {
    pub fn all_reduce(communicator: &'a Communicator, stream: &'a Stream, count: usize) -> Self {
        let sum = |i| (0..communicator.ranks()).map(|rank| value(rank, i)).sum();
        let reduce = |input, output| vec![Request::all_reduce(input, output, count, DataType::U32, Op::Sum)];
        Self::new(communicator, stream, count, (0..count).map(sum).collect(), reduce)
    }

    #[track_caller]
    pub fn check(self) {
        let output = self.output.to_vec(self.stream).unwrap();
        self.communicator.status().unwrap();
        let wrong = output.iter().zip(&self.expected).position(|(found, expected)| found != expected);
        assert_eq!(wrong, None, "{:?} has a wrong element among {}", self.communicator, output.len());
    }

    fn new(
        communicator: &'a Communicator,
        stream: &'a Stream,
        inputs: usize,
        expected: Vec<u32>,
        requests: impl FnOnce(*const u8, *mut u8) -> Vec<Request>,
    ) -> Self {
        let values: Vec<_> = (0..inputs).map(|i| value(communicator.rank(), i)).collect();
        let input = DeviceBuffer::from_slice(communicator.device(), &values).unwrap();
        let mut output = DeviceBuffer::<u32>::zeroed(communicator.device(), expected.len()).unwrap();
        let mut group = Group::new();
        for request in requests(input.as_ptr().cast(), output.as_mut_ptr().cast()) {
            // SAFETY: the buffers have the calls' lengths, and are not freed while a kernel runs.
            unsafe { group.push(communicator, request, stream.as_raw()) }.unwrap();
        }
        group.run().unwrap();
        Self { communicator, stream, _input: input, output, expected }
    }
}

fn value(rank: usize, index: usize) -> u32 {
    ((rank + 1) << 20 | index) as u32
}
