//! The slices, views and streams of the cudarc crate.
//!
//! cudarc orders the uses of a slice, and its free, with events. A call waits for them before it is queued, and
//! records them afterwards, just as cudarc's own launches do.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop,
};

use super::buffer::{Guard, Span};
use super::{Buffer, BufferMut, Plain};
use crate::device::Device;
use crate::device::gpu::Stream;
use crate::error::{Result, error};

impl Stream {
    /// A stream of cudarc, on which calls can take that crate's slices and views.
    ///
    /// It cannot [`capture`](Self::capture), since a graph could not keep those slices alive.
    ///
    /// # Errors
    ///
    /// If its context is not the GPU's primary one, which `CudaContext::new` gives.
    pub fn from_cudarc(stream: &Arc<CudaStream>) -> Result<Self> {
        // SAFETY: the stream is on that GPU, and the result keeps it alive. Nothing is sent to it but by a call, which
        // uses the thread that makes it.
        let borrowed = unsafe { Self::from_raw(device_of(stream)?, stream.cu_stream().cast()) }?;
        Ok(borrowed.owned_by(stream.clone()))
    }
}

impl Guard for SyncOnDrop<'_> {}

/// Guards an input. cudarc remembers only a slice's latest read, so a later one would hide the call's from the slice's
/// free. Hence the slice's own stream waits for the call.
struct Reading<'a> {
    _event: SyncOnDrop<'a>,
    of_slice: &'a CudaStream,
    of_call: &'a CudaStream,
}

impl Guard for Reading<'_> {}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        let context = self.of_call.context();
        if context.is_managing_stream_synchronization()
            && self.of_slice.cu_stream() != self.of_call.cu_stream()
        {
            context.record_err(self.of_slice.join(self.of_call));
        }
    }
}

macro_rules! inputs {
    ($($type:ty),*) => {$(
        impl<T: Plain> Buffer<T> for $type {
            fn span<'a>(&'a self, stream: Option<&'a Stream>) -> Result<Span<'a>> {
                let (of_slice, of_call) = (DeviceSlice::stream(self), cudarc_stream(stream, self)?);
                let (address, event) = self.device_ptr(of_call);
                span::<T>(of_call, address, self.len(), Reading { _event: event, of_slice, of_call })
            }
        }
    )*};
}

inputs!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);

// A peer may send any bytes, and nothing checks them on a GPU. So an output is of a type that has no invalid values.
macro_rules! outputs {
    ($($type:ty),*) => {$(
        impl<T: Plain + Pod> BufferMut<T> for $type {
            fn span_mut<'a>(&'a mut self, stream: Option<&'a Stream>) -> Result<Span<'a>> {
                let (stream, len) = (cudarc_stream(stream, self)?, self.len());
                let (address, event) = self.device_ptr_mut(stream);
                span::<T>(stream, address, len, event)
            }
        }
    )*};
}

outputs!(CudaSlice<T>, CudaViewMut<'_, T>);

fn span<'a, T>(stream: &CudaStream, address: u64, len: usize, guard: impl Guard + 'a) -> Result<Span<'a>> {
    let start = std::ptr::with_exposed_provenance::<T>(address as usize);
    Ok(Span { guard: Some(Box::new(guard)), ..Span::new(device_of(stream)?, start, len) })
}

/// cudarc keeps no order between the streams of two `CudaContext` values, even on one GPU.
fn cudarc_stream<'a, T>(stream: Option<&'a Stream>, slice: &impl DeviceSlice<T>) -> Result<&'a CudaStream> {
    let stream = stream.and_then(Stream::owner::<CudaStream>);
    stream.filter(|stream| Arc::ptr_eq(stream.context(), slice.stream().context())).ok_or_else(|| {
        error!(
            InvalidArgument,
            "a buffer of cudarc needs a stream of its own context, from Stream::from_cudarc"
        )
    })
}

fn device_of(stream: &CudaStream) -> Result<Device> {
    match stream.context() {
        context if context.is_primary() => Ok(Device::Cuda(context.ordinal())),
        _ => Err(error!(
            InvalidArgument,
            "convoke works only in a GPU's primary context, as CudaContext::new gives"
        )),
    }
}
