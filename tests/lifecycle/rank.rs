//! A rank with buffers of its own, which is used alike on the host and on a GPU.

use std::fmt::Debug;
use std::sync::Arc;

use convoke::DataType::F32;
use convoke::{Communicator, Device, DeviceBuffer, Error, Group, Op, Request, Result, Stream};

/// Counts of `f32` that take the flagged wire, several lanes, and slots or the mapped wire.
pub const TINY: usize = 7;
pub const MEDIUM: usize = 5000;
pub const LARGE: usize = 1 << 17;

/// Elements in each buffer: a large block for each of three ranks.
const CAPACITY: usize = 3 * LARGE;

/// Makes a request from a rank's input and output.
pub type Call = fn(*const u8, *mut u8) -> Request;

/// Every element of its input is its rank plus one.
pub struct Rank {
    /// First, so that its calls have ended before the buffers go.
    pub communicator: Arc<Communicator>,
    pub buffers: Buffers,
}

#[expect(clippy::large_enum_variant, reason = "a test has a few")]
pub enum Buffers {
    Host { input: Vec<f32>, output: Vec<f32> },
    Gpu { input: DeviceBuffer<f32>, output: DeviceBuffer<f32>, stream: Arc<Stream> },
}

/// Calls whose results are checked.
#[derive(Clone, Copy, Debug)]
pub enum Work {
    Sum(usize),
    /// Large ones read the peers' buffers even between host processes.
    Gather(usize),
    /// Each rank sends to the next.
    Pass(usize),
}

impl Work {
    pub const ON_EACH_WIRE: [Self; 4] =
        [Self::Sum(TINY), Self::Sum(LARGE), Self::Gather(LARGE), Self::Pass(3 * LARGE)];
}

impl Rank {
    pub fn new(communicator: Communicator) -> Self {
        let values = vec![(communicator.rank() + 1) as f32; CAPACITY];
        let buffers = match communicator.device() {
            Device::Host => Buffers::Host { input: values, output: vec![0.0; CAPACITY] },
            gpu => Buffers::Gpu {
                input: DeviceBuffer::from_slice(gpu, &values).unwrap(),
                output: DeviceBuffer::zeroed(gpu, CAPACITY).unwrap(),
                stream: Arc::new(Stream::new(gpu).unwrap()),
            },
        };
        Self { communicator: Arc::new(communicator), buffers }
    }

    pub fn sum(&mut self, count: usize) -> Result<()> {
        self.work(Work::Sum(count))
    }

    /// Does `work` and waits for it. A wrong result that is reported as a success panics.
    pub fn work(&mut self, work: Work) -> Result<()> {
        self.buffers.clear_output();
        self.start(work)?;
        self.finish().inspect(|()| self.check(work))
    }

    /// Makes the calls of `work`. A GPU rank has only queued them.
    pub fn start(&mut self, work: Work) -> Result<()> {
        let (rank, ranks) = (self.communicator.rank(), self.communicator.ranks());
        self.submit(|input, output| match work {
            Work::Sum(count) => vec![Request::all_reduce(input, output, count, F32, Op::Sum)],
            Work::Gather(count) => vec![Request::all_gather(input, output, count, F32)],
            Work::Pass(count) => vec![
                Request::send(input, count, F32, (rank + 1) % ranks),
                Request::receive(output, count, F32, (rank + ranks - 1) % ranks),
            ],
        })
    }

    pub fn check(&self, work: Work) {
        let (rank, ranks) = (self.communicator.rank(), self.communicator.ranks());
        let expected = match work {
            Work::Sum(count) => vec![(ranks * (ranks + 1) / 2) as f32; count],
            Work::Gather(count) => (1..=ranks).map(|n| vec![n as f32; count]).collect::<Vec<_>>().concat(),
            Work::Pass(count) => vec![((rank + ranks - 1) % ranks + 1) as f32; count],
        };
        assert!(self.buffers.output_starts_with(&expected), "rank {rank} has a wrong result of {work:?}");
    }

    /// Makes one call, which must fit the buffers, and waits for it.
    pub fn run(&mut self, call: impl FnOnce(*const u8, *mut u8) -> Request) -> Result<()> {
        self.submit(|input, output| vec![call(input, output)])?;
        self.finish()
    }

    /// Makes calls together. They must fit the buffers.
    pub fn submit(&mut self, calls: impl FnOnce(*const u8, *mut u8) -> Vec<Request>) -> Result<()> {
        let (input, output, stream) = match &mut self.buffers {
            Buffers::Host { input, output } => (input.as_ptr(), output.as_mut_ptr(), std::ptr::null_mut()),
            Buffers::Gpu { input, output, stream } => (input.as_ptr(), output.as_mut_ptr(), stream.as_raw()),
        };
        // SAFETY: a host rank's calls end here, and a GPU's buffers are not freed while calls are queued.
        unsafe {
            match calls(input.cast(), output.cast())[..] {
                [request] => self.communicator.submit(request, stream),
                ref requests => {
                    let mut group = Group::new();
                    requests
                        .iter()
                        .try_for_each(|&request| group.push(&self.communicator, request, stream))?;
                    group.run()
                }
            }
        }
    }

    /// Waits until a GPU rank's stream is released. Its error must be readable by then.
    pub fn finish(&self) -> Result<()> {
        let Buffers::Gpu { stream, .. } = &self.buffers else { return Ok(()) };
        stream.synchronize().unwrap();
        self.communicator.status()
    }

    /// Does `work` until it fails.
    pub fn work_until_error(&mut self, work: Work) -> Error {
        std::iter::repeat_with(|| self.work(work)).find_map(Result::err).unwrap()
    }
}

impl Buffers {
    pub fn stream(&self) -> Arc<Stream> {
        let Self::Gpu { stream, .. } = self else { panic!("a host rank has no stream") };
        stream.clone()
    }

    pub fn clear_output(&mut self) {
        match self {
            Self::Host { output, .. } => *output = vec![0.0; CAPACITY],
            Self::Gpu { output, stream, .. } => output.write(stream, &vec![0.0; CAPACITY]).unwrap(),
        }
    }

    pub fn output_is_clear(&self) -> bool {
        self.output_starts_with(&vec![0.0; CAPACITY])
    }

    /// Ruins the result of any peer that still reads the input.
    pub fn spoil_input(&mut self) {
        let junk = vec![-1.0; CAPACITY];
        match self {
            Self::Host { input, .. } => input.copy_from_slice(&junk),
            Self::Gpu { input, stream, .. } => input.write(stream, &junk).unwrap(),
        }
    }

    pub fn output_starts_with(&self, expected: &[f32]) -> bool {
        // As bytes, which even a debug build compares quickly.
        let matches = |values: &[f32]| {
            bytemuck::cast_slice::<_, u8>(values).starts_with(bytemuck::cast_slice(expected))
        };
        match self {
            Self::Host { output, .. } => matches(output),
            Self::Gpu { output, stream, .. } => matches(&output.to_vec(stream).unwrap()),
        }
    }
}

/// The error of `outcome`, whose text must contain all of `words`.
#[track_caller]
pub fn expect_error<T: Debug>(outcome: Result<T>, words: &[&str]) -> Error {
    let error = outcome.unwrap_err();
    assert!(words.iter().all(|word| error.to_string().contains(word)), "\"{error}\" lacks one of {words:?}");
    error
}
