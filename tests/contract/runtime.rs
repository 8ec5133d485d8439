//! A client's own calls to its GPU runtime. CUDA's driver API and HIP differ only in their names.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::sync::LazyLock;

use convoke::Device;

const NOT_READY: c_int = 600;

static GPUS: LazyLock<Vec<Device>> = LazyLock::new(|| Device::gpus().unwrap());

/// GPU memory, in 32-bit words. What [`Words::allocate`] gives is never freed.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Words(pub usize);

#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Stream(pub usize);

pub struct Event(usize);

/// An instantiated graph.
pub struct Graph(usize);

#[derive(Clone, Copy)]
pub enum CaptureMode {
    Global,
    ThreadLocal,
    Relaxed,
}

/// Calls the function with the first name on HIP and with the second on CUDA, and gives its result code.
macro_rules! code {
    ($hip:literal | $cuda:literal $(, $argument:expr => $type:ty)*) => {{
        // SAFETY: these are the function's parameters in both vendors' headers.
        let function = unsafe { std::mem::transmute::<*mut c_void, extern "C" fn($($type),*) -> c_int>(find($hip, $cuda)) };
        function($($argument),*)
    }};
}

/// As [`code`], for a call that must succeed.
macro_rules! call {
    ($hip:literal | $($rest:tt)*) => { assert_eq!(code!($hip | $($rest)*), 0, "{:?} failed", $hip) };
}

fn find(hip: &CStr, cuda: &CStr) -> *mut c_void {
    let (libraries, name): (&[&CStr], _) = match GPUS[0] {
        Device::Cuda(_) => (&[c"libcuda.so.1"], cuda),
        _ => (&[c"libamdhip64.so.6", c"libamdhip64.so.7"], hip),
    };
    // SAFETY: it only finds the library that `Device::gpus` has loaded.
    let open = |file: &&CStr| unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD) };
    let library = libraries.iter().map(open).find(|library| !library.is_null()).unwrap();
    // SAFETY: the library stays open.
    let function = unsafe { libc::dlsym(library, name.as_ptr()) };
    assert!(!function.is_null(), "the runtime lacks {name:?}");
    function
}

/// Makes the GPU of `rank` this thread's current one. Ranks share GPUs if there are too few.
pub fn use_gpu(rank: usize) -> Device {
    let number = rank % GPUS.len();
    if let Device::Cuda(_) = GPUS[number] {
        let mut context = 0;
        call!(c"" | c"cuDevicePrimaryCtxRetain", &mut context => &mut usize, number as c_int => c_int);
        call!(c"" | c"cuCtxSetCurrent", context => usize);
    } else {
        call!(c"hipSetDevice" | c"", number as c_int => c_int);
    }
    GPUS[number]
}

/// Bytes of the current GPU. On a real one, other processes count too.
pub fn memory_in_use() -> usize {
    let (mut free, mut total) = (0, 0);
    call!(c"hipMemGetInfo" | c"cuMemGetInfo_v2", &mut free => &mut usize, &mut total => &mut usize);
    total - free
}

impl Words {
    pub const NULL: Self = Self(0);

    pub fn allocate(count: usize) -> Self {
        let mut address = 0;
        call!(c"hipMalloc" | c"cuMemAlloc_v2", &mut address => &mut usize, 4 * count.max(1) => usize);
        Self(address)
    }

    pub fn at(self, index: usize) -> Self {
        Self(self.0 + 4 * index)
    }
}

impl Stream {
    pub const NULL: Self = Self(0);
    /// One handle that means another stream on each thread.
    pub const PER_THREAD: Self = Self(2);

    pub fn new() -> Self {
        let (mut stream, non_blocking) = (0, 1);
        call!(c"hipStreamCreateWithPriority" | c"cuStreamCreateWithPriority", &mut stream => &mut usize, non_blocking => c_uint, 0 => c_int);
        Self(stream)
    }

    /// Its work goes on.
    pub fn destroy(self) {
        call!(c"hipStreamDestroy" | c"cuStreamDestroy_v2", self => Self);
    }

    pub fn synchronize(self) {
        call!(c"hipStreamSynchronize" | c"cuStreamSynchronize", self => Self);
    }

    pub fn is_idle(self) -> bool {
        let code = code!(c"hipStreamQuery" | c"cuStreamQuery", self => Self);
        assert!(code == 0 || code == NOT_READY, "a stream's query gave {code}");
        code == 0
    }

    /// Sets every byte of `count` words.
    pub fn fill(self, target: Words, byte: u8, count: usize) {
        call!(c"hipMemsetD8Async" | c"cuMemsetD8Async", target => Words, byte => u8, 4 * count => usize, self => Self);
    }

    /// Returns when the words have arrived.
    pub fn write(self, target: Words, values: &[u32]) {
        call!(c"hipMemcpyHtoDAsync" | c"cuMemcpyHtoDAsync_v2", target => Words, values.as_ptr() => *const u32, size_of_val(values) => usize, self => Self);
        self.synchronize();
    }

    /// What the words hold once the stream has got here.
    pub fn read(self, source: Words, count: usize) -> Vec<u32> {
        let mut values = vec![0; count];
        // CUDA would wait by itself, but with a lock that holds up the process's other threads.
        self.synchronize();
        call!(c"hipMemcpyDtoHAsync" | c"cuMemcpyDtoHAsync_v2", values.as_mut_ptr() => *mut u32, source => Words, 4 * count => usize, self => Self);
        self.synchronize();
        values
    }

    pub fn record(self) -> Event {
        let (mut event, without_timing) = (0, 2);
        call!(c"hipEventCreateWithFlags" | c"cuEventCreate", &mut event => &mut usize, without_timing => c_uint);
        call!(c"hipEventRecord" | c"cuEventRecord", event => usize, self => Self);
        Event(event)
    }

    pub fn wait_for(self, event: &Event) {
        call!(c"hipStreamWaitEvent" | c"cuStreamWaitEvent", self => Self, event.0 => usize, 0 => c_uint);
    }

    /// Waits for all that `other` has been given so far.
    pub fn follow(self, other: Self) {
        self.wait_for(&other.record());
    }

    pub fn begin_capture(self, mode: CaptureMode) {
        call!(c"hipStreamBeginCapture" | c"cuStreamBeginCapture_v2", self => Self, mode as c_int => c_int);
    }

    pub fn end_capture(self) -> Graph {
        let (mut graph, mut executable) = (0, 0);
        call!(c"hipStreamEndCapture" | c"cuStreamEndCapture", self => Self, &mut graph => &mut usize);
        call!(c"hipGraphInstantiateWithFlags" | c"cuGraphInstantiateWithFlags", &mut executable => &mut usize, graph => usize, 0 => u64);
        call!(c"hipGraphDestroy" | c"cuGraphDestroy", graph => usize);
        Graph(executable)
    }

    pub fn replay(self, graph: &Graph) {
        call!(c"hipGraphLaunch" | c"cuGraphLaunch", graph.0 => usize, self => Self);
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        call!(c"hipEventDestroy" | c"cuEventDestroy_v2", self.0 => usize);
    }
}

impl Drop for Graph {
    /// Replays that have been launched go on.
    fn drop(&mut self) {
        call!(c"hipGraphExecDestroy" | c"cuGraphExecDestroy", self.0 => usize);
    }
}
