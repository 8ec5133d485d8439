//! One GPU back end over two function tables, CUDA's and HIP's, which are loaded at run time.
//!
//! Every call goes through the gate, and so does the one callback, which says that a graph is gone. No fat
//! binary is registered, and no code is ever unloaded. Releasing anything can wait for a kernel that waits for
//! a peer, so no `Drop` here calls a driver: each hands its object to the pool or the driver proxy.

mod activity;
mod buffer;
mod context;
mod cuda;
mod driver_proxy;
mod frees;
mod graph;
mod hip;
mod info;
mod mapping;
mod memory;
mod nodes;
mod peer;
mod pool;
mod probe;
mod queue;
mod ranks;
mod runtime;
mod search;
mod slice;
mod stream;
#[cfg(feature = "programs")]
mod survey;
mod table;
#[cfg(all(test, not(feature = "hip-sys")))]
mod tests;
mod uses;
mod vendor;

use std::collections::HashMap;
use std::ffi::{CStr, c_int};
use std::sync::{Arc, OnceLock};

use convoke_proxy::{Epoch, PerProcess, warm_up};
use parking_lot::Mutex;

pub(crate) use self::activity::{Activity, Recording};
pub use self::buffer::DeviceBuffer;
use self::context::Context;
#[cfg(feature = "programs")]
pub(crate) use self::graph::Capture;
pub use self::graph::Graph;
pub(crate) use self::info::{Identity, Info};
pub(crate) use self::mapping::{IpcHandle, host_pages};
pub(crate) use self::memory::Memory;
pub(crate) use self::nodes::Node;
pub(crate) use self::peer::Reach;
pub(crate) use self::pool::Coherence;
pub(crate) use self::queue::{Event, RawStream, StreamId};
use self::queue::{OwnedStream, Priority};
pub(crate) use self::runtime::Runtime;
use self::runtime::call;
pub use self::slice::{DeviceSlice, DeviceSliceMut};
pub use self::stream::Stream;
#[cfg(feature = "programs")]
pub(crate) use self::survey::Survey;
use self::table::{Handle, Outcome, fetch};
pub(crate) use self::vendor::Vendor;
use super::{Device, MemoryInfo};
use crate::error::{Error, Result, error};

/// The same attribute of a kernel for both vendors.
const FUNCTION_MAX_THREADS: c_int = 0;

static GPUS: PerProcess<Mutex<HashMap<Device, Arc<Slot>>>> = PerProcess::new();

/// A device's place in the cache. Each has its own lock, so devices open side by side.
#[derive(Default)]
struct Slot {
    opening: Mutex<()>,
    gpu: OnceLock<Arc<Gpu>>,
}

/// The kernels of the embedded code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kernel {
    Flagged,
    FlaggedGroup,
    Collective,
    Wait,
    Probe,
    Stamp,
}

/// In the order of [`Kernel`].
const KERNEL_NAMES: [&CStr; 6] = [
    c"ncclKernel_convoke_flagged",
    c"ncclKernel_convoke_group",
    c"ncclKernel_convoke_collective",
    c"ncclKernel_convoke_wait",
    c"ncclKernel_convoke_probe",
    c"ncclKernel_convoke_stamp",
];

/// The one parameter of every kernel, which takes it by value.
#[derive(Clone)]
#[repr(C, align(16))]
pub(crate) struct Arguments(pub [u64; 480]);

#[derive(Clone, Copy)]
struct Shape {
    blocks: u32,
    threads: u32,
}

/// A GPU with our kernels loaded. There is one for each device in a process.
pub(crate) struct Gpu {
    context: Context,
    info: Info,
    kernels: [Handle; KERNEL_NAMES.len()],
    max_threads: [u32; KERNEL_NAMES.len()],
    stream: OwnedStream,
    has_coherent_memory: bool,
}

impl Gpu {
    pub fn open(device: Device) -> Result<Arc<Self>> {
        Epoch::now().check()?;
        let slot = Self::slot(device);
        let _opening = slot.opening.lock();
        if let Some(gpu) = slot.gpu.get() {
            return Ok(gpu.clone());
        }
        let gpu = Arc::new(warm_up(|| Self::new(device))?);
        Ok(slot.gpu.get_or_init(|| gpu).clone())
    }

    pub fn device(&self) -> Device {
        self.context.device
    }

    pub fn info(&self) -> &Info {
        &self.info
    }

    pub fn memory(&self) -> Result<MemoryInfo> {
        let (mut free, mut total) = (0, 0);
        self.context
            // SAFETY: both results are a `size_t`.
            .relaxed(|runtime| unsafe { call!(runtime, memory_info(&raw mut free, &raw mut total)) })?;
        Ok(MemoryInfo { free: free as u64, total: total as u64 })
    }

    /// Whether [`Coherence::System`] is to be had. If not, flags belong in pinned memory.
    pub fn has_coherent_memory(&self) -> bool {
        self.has_coherent_memory
    }

    /// Runs `calls`, of another library's, with this GPU current and no capture in their way.
    pub fn while_current<T>(&self, calls: impl FnOnce() -> T) -> Result<T> {
        self.context.relaxed(|_| Ok(calls()))
    }

    /// The largest block that `kernel` runs in.
    #[inline]
    pub fn max_threads(&self, kernel: Kernel) -> u32 {
        self.max_threads[kernel as usize].min(self.info.max_threads)
    }

    /// Queues `kernel`, which reads no more than the first `used` bytes of `arguments`.
    #[inline]
    pub fn launch(
        &self,
        kernel: Kernel,
        blocks: u32,
        threads: u32,
        arguments: &Arguments,
        used: usize,
        stream: RawStream,
    ) -> Result<()> {
        let (function, shape) = (self.kernels[kernel as usize], Shape { blocks, threads });
        // SAFETY: every kernel of ours takes one `Arguments`, and whoever names a stream keeps it alive.
        self.context.run(|runtime| unsafe {
            call!(runtime, enqueue(function, shape, arguments, used, stream.handle()))
        })
    }

    fn new(device: Device) -> Result<Self> {
        let context = Context::new(device)?;
        let info = context.run(|runtime| Info::read(runtime, context.id))?;
        let code = info.code().map_err(|why| error!(Device, "cannot use {device} ({}): {why}", info.name))?;
        driver_proxy::start(frees::free_in_background)?;

        let kernels = context.relaxed(|runtime| load_kernels(runtime, code))?;
        let mut max_threads = [0; KERNEL_NAMES.len()];
        for (max_threads, function) in max_threads.iter_mut().zip(kernels) {
            *max_threads = context.relaxed(|runtime| {
                // SAFETY: the function is loaded, and the attribute is an `int`.
                fetch(|limit| unsafe {
                    call!(runtime, function_attribute(limit, FUNCTION_MAX_THREADS, function))
                })
            })? as u32;
        }
        let has_coherent_memory = context.relaxed(|runtime| call!(runtime, has_coherent_memory()))?;
        // HIP keeps separate hardware queues for each priority. So this stream takes none from the user's
        // streams, and its copies never sit behind a kernel that waits for a peer.
        let stream = OwnedStream::new(&context, Priority::High)?;

        let gpu = Self { context, info, kernels, max_threads, stream, has_coherent_memory };
        // A first call counts as a warm-up, which exit waits for. Later ones may take a long time.
        gpu.synchronize(gpu.own_stream())?;
        gpu.is_idle(gpu.own_stream())?;
        Ok(gpu)
    }

    fn is_open(device: Device) -> bool {
        Self::slot(device).gpu.get().is_some()
    }

    fn slot(device: Device) -> Arc<Slot> {
        let Ok(gpus) = GPUS.get_or_try_init(|| Ok::<_, std::convert::Infallible>(Mutex::default()));
        gpus.lock().entry(device).or_default().clone()
    }

    fn out_of_memory(&self, len: usize) -> Error {
        let state = self.memory().map(|MemoryInfo { free, total }| format!("; {free} of {total} are free"));
        error!(
            Device,
            "out of memory on {}: cannot allocate {len} bytes{}",
            self.device(),
            state.unwrap_or_default()
        )
    }
}

/// Loads `code` on the current device, so completely that no launch has anything left to do.
fn load_kernels(runtime: &Runtime, code: &'static [u8]) -> Outcome<[Handle; KERNEL_NAMES.len()]> {
    // SAFETY: the image is a whole code object, or PTX with its NUL, and it outlives the module.
    let module = fetch(|module| unsafe { call!(runtime, module_load(module, Handle::of(code.as_ptr()))) })?;
    let mut kernels = [Handle::NULL; KERNEL_NAMES.len()];
    for (kernel, name) in kernels.iter_mut().zip(KERNEL_NAMES) {
        // SAFETY: the module is loaded, and the name ends in a NUL.
        unsafe { call!(runtime, module_function(kernel, module, name.as_ptr())) }?;
        call!(runtime, prepare(*kernel))?;
    }
    Ok(kernels)
}
