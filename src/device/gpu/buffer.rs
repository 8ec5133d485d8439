//! Typed GPU memory for Rust callers.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::Pod;

use super::frees::{self, Occasion};
use super::{Gpu, Memory, Stream};
use crate::device::Device;
use crate::error::{Result, error};

/// An array of `T` in a GPU's memory.
///
/// Dropping it never blocks, and is safe while collectives that use it are still queued, or recorded in a
/// [`Graph`](super::Graph). While a GPU rank lives, the memory is kept until a later allocation frees or reuses
/// it, so kernels of your own must be done with it by then.
pub struct DeviceBuffer<T> {
    memory: Memory,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> DeviceBuffer<T> {
    /// `len` elements whose bytes are all zero.
    pub fn zeroed(device: Device, len: usize) -> Result<Self> {
        let size = size_of::<T>();
        let bytes = len.checked_mul(size).ok_or_else(|| {
            error!(InvalidArgument, "{len} elements of {size} bytes are more than any memory holds")
        })?;
        Ok(Self { memory: Gpu::open(device)?.allocate_buffer(bytes)?, len, element: PhantomData })
    }

    /// A copy of `values`, which is complete when this returns.
    pub fn from_slice(device: Device, values: &[T]) -> Result<Self> {
        let buffer = Self::zeroed(device, values.len())?;
        buffer.memory.write(0, bytemuck::cast_slice(values))?;
        Ok(buffer)
    }

    /// Waits for the work on `stream`, then replaces the contents with `values`, of the same length.
    pub fn write(&mut self, stream: &Stream, values: &[T]) -> Result<()> {
        if values.len() != self.len {
            return Err(error!(
                InvalidArgument,
                "cannot write {} elements to a buffer of {}",
                values.len(),
                self.len
            ));
        }
        self.after(stream, || self.memory.write_on(stream.raw(), 0, bytemuck::cast_slice(values)))
    }

    /// Waits for the work on `stream`, then returns the contents.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        let mut values = Vec::new();
        values.try_reserve_exact(self.len).map_err(|_| {
            error!(System, "out of host memory: cannot allocate {} bytes", self.memory.size())
        })?;
        values.resize(self.len, T::zeroed());
        self.after(stream, || self.memory.read_on(stream.raw(), 0, bytemuck::cast_slice_mut(&mut values)))?;
        Ok(values)
    }
}

impl<T> DeviceBuffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The GPU that holds it.
    pub fn device(&self) -> Device {
        self.memory.gpu().device()
    }

    /// The address on the GPU, for kernels of your own. The host must not dereference it.
    pub fn as_ptr(&self) -> *const T {
        std::ptr::with_exposed_provenance(self.memory.address() as usize)
    }

    /// As [`as_ptr`](Self::as_ptr), for kernels that write.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.as_ptr().cast_mut()
    }

    /// Drops it, and unless a kernel of ours runs, frees it now. That waits for the program's own kernels.
    pub(crate) fn free(self) {
        drop(self);
        frees::free_all(Occasion::Spare);
    }

    fn after(&self, stream: &Stream, copy: impl FnOnce() -> Result<()>) -> Result<()> {
        stream.expect_on(self.device(), "the buffer")?;
        let _turn = stream.outside_capture("copy to or from the host")?;
        // A copy of pageable memory would do this wait itself, but on staging buffers that other ranks need.
        stream.synchronize()?;
        copy()
    }
}

impl<T> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceBuffer").field("device", &self.device()).field("len", &self.len).finish()
    }
}
