//! Where a call is made, and the checks that only types allow: of devices and of lengths.

use std::cell::RefCell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::{fmt, ptr};

use super::buffer::{Extent, Guard, Span};
use super::{Buffer, BufferMut, Plain, Reducible, validity};
use crate::api::group::Group;
use crate::call::number::Op;
use crate::call::request::Request;
use crate::communicator::Communicator;
use crate::device::Device;
use crate::device::gpu::Stream;
use crate::error::{Error, Result, error};

/// A GPU rank with the stream that its [`Collectives`](crate::Collectives) go on. [`Communicator::on`] makes one.
#[derive(Clone, Copy, Debug)]
pub struct OnStream<'a> {
    communicator: &'a Communicator,
    stream: &'a Stream,
}

impl Communicator {
    /// This rank's calls on `stream`, which must be on its GPU.
    ///
    /// They return once they are queued. Their buffers may at once be dropped, or passed on to the same stream or
    /// the same rank. Other work on another stream does not wait for them.
    ///
    /// ```no_run
    /// use convoke::{Collectives, Communicator, Device, DeviceBuffer, Op, Stream};
    ///
    /// let communicator = Communicator::from_env(Device::Hip)?;
    /// let stream = Stream::new(communicator.device())?;
    /// let mut gradient = DeviceBuffer::from_slice(communicator.device(), &[0.5f32; 1024])?;
    ///
    /// communicator.on(&stream).all_reduce_in_place(&mut gradient, Op::Avg)?;
    ///
    /// let average = gradient.to_vec(&stream)?;
    /// communicator.status()?; // A call that fails releases its stream too.
    /// # Ok::<(), convoke::Error>(())
    /// ```
    pub fn on<'a>(&'a self, stream: &'a Stream) -> OnStream<'a> {
        OnStream { communicator: self, stream }
    }
}

/// Has a context, where buffers that are borrowed for `'b` are safe to use. Unnameable outside, which seals
/// [`Collectives`](crate::Collectives).
pub trait Caller<'b> {
    /// `call` names the collective in errors.
    fn context(&self, call: &'static str) -> CallContext<'_, 'b>;
}

/// Host calls have ended on return.
impl<'b> Caller<'b> for Communicator {
    fn context(&self, call: &'static str) -> CallContext<'_, 'b> {
        CallContext {
            call,
            communicator: self,
            stream: None,
            batch: None,
            guards: RefCell::default(),
            buffers: PhantomData,
        }
    }
}

/// A [`DeviceBuffer`](crate::DeviceBuffer)'s memory outlives the kernels that use it, and the host has no
/// reference to it.
impl<'b> Caller<'b> for OnStream<'_> {
    fn context(&self, call: &'static str) -> CallContext<'_, 'b> {
        CallContext { stream: Some(self.stream), ..self.communicator.context(call) }
    }
}

/// One call in the making.
pub struct CallContext<'a, 'b> {
    /// How long buffers must stay borrowed.
    pub(super) buffers: PhantomData<&'b mut &'b ()>,
    pub(super) call: &'static str,
    pub(super) communicator: &'a Communicator,
    pub(super) stream: Option<&'a Stream>,
    /// Takes the call, if it is not to be made at once.
    pub(super) batch: Option<&'a RefCell<Batch>>,
    pub(super) guards: RefCell<Vec<Box<dyn Guard>>>,
}

/// The calls that a scope has yet to start, and the guards of their buffers.
#[derive(Default)]
pub(super) struct Batch {
    pub group: Group,
    pub guards: Vec<Box<dyn Guard>>,
}

impl<'b> CallContext<'_, 'b> {
    pub(super) fn rank(&self) -> usize {
        self.communicator.rank()
    }

    pub(super) fn ranks(&self) -> usize {
        self.communicator.ranks()
    }

    pub(super) fn input<T: Plain>(&self, buffer: &'b (impl Buffer<T> + ?Sized)) -> Result<Extent> {
        self.accept("input", buffer.span(self.stream)?)
    }

    pub(super) fn output<T: Plain>(&self, buffer: &'b mut (impl BufferMut<T> + ?Sized)) -> Result<Extent> {
        let extent = self.accept("output", buffer.span_mut(self.stream)?)?;
        if self.communicator.device() == Device::Host {
            // SAFETY: the buffer is on the host, and guards are dropped within `'b`, after the call.
            self.guards.borrow_mut().extend(unsafe { validity::guard::<T>(extent) });
        }
        Ok(extent)
    }

    /// The operator that does `op` to values of `T`.
    pub(super) fn operator<T: Reducible>(&self, op: Op) -> Result<Op> {
        T::operator(op)
            .ok_or_else(|| self.refuse(format_args!("there is no {op} of {}", std::any::type_name::<T>())))
    }

    /// Fails unless the buffer called `name` has `wanted` elements.
    pub(super) fn expect_len(&self, name: &str, span: Extent, wanted: usize) -> Result<()> {
        if span.len != wanted {
            return Err(
                self.refuse(format_args!("the {name} has {} elements, and must have {wanted}", span.len))
            );
        }
        Ok(())
    }

    /// As [`expect_len`](Self::expect_len), for a block of `count` elements for each rank.
    pub(super) fn expect_blocks(&self, name: &str, span: Extent, count: usize) -> Result<()> {
        self.expect_len(name, span, count.saturating_mul(self.ranks()))
    }

    /// As [`expect_len`](Self::expect_len), for the buffers of all blocks and of this rank's.
    pub(super) fn expect_counts(
        &self,
        whole: (&str, Extent),
        own: (&str, Extent),
        counts: &[usize],
    ) -> Result<()> {
        self.expect_one_count_each(counts)?;
        self.expect_len(own.0, own.1, counts[self.rank()])?;
        self.expect_total(whole.0, whole.1, counts)
    }

    /// As [`expect_len`](Self::expect_len), for a block of `counts[r]` elements for each rank `r`.
    pub(super) fn expect_total(&self, name: &str, span: Extent, counts: &[usize]) -> Result<()> {
        self.expect_one_count_each(counts)?;
        self.expect_len(name, span, counts.iter().fold(0, |sum, &count| count.saturating_add(sum)))
    }

    /// The count of one block, in a buffer that has one for each rank.
    pub(super) fn block_len(&self, name: &str, span: Extent) -> Result<usize> {
        let (len, ranks) = (span.len, self.ranks());
        if !len.is_multiple_of(ranks) {
            return Err(
                self.refuse(format_args!("the {name}'s {len} elements do not divide among {ranks} ranks"))
            );
        }
        Ok(len / ranks)
    }

    /// Makes `requests` together, or adds them to the group.
    ///
    /// # Safety
    /// They lie within buffers that this context has checked, and that are borrowed for its caller's `'b`.
    pub(super) unsafe fn make(&self, requests: &[Request]) -> Result<()> {
        let stream = self.raw_stream()?;
        let push_to = |group: &mut Group| {
            // SAFETY: by the caller's word, and by what each `Caller` says of `'b`.
            requests.iter().try_for_each(|&request| unsafe { group.push(self.communicator, request, stream) })
        };
        match (self.batch, requests) {
            (Some(batch), _) => {
                let batch = &mut *batch.borrow_mut();
                batch.guards.append(&mut self.guards.borrow_mut());
                push_to(&mut batch.group)
            }
            // SAFETY: as above.
            (None, &[request]) => unsafe { self.communicator.submit(request, stream) },
            (None, _) => {
                let mut group = Group::new();
                push_to(&mut group)?;
                group.run()
            }
        }
    }

    fn accept(&self, name: &str, Span { extent, device, guard }: Span<'_>) -> Result<Extent> {
        self.expect_here(name, device)?;
        // SAFETY: a guard borrows the buffer and the stream. It is dropped with this context or by its scope, which
        // both of them outlive.
        let guard =
            unsafe { std::mem::transmute::<Option<Box<dyn Guard + '_>>, Option<Box<dyn Guard>>>(guard) };
        self.guards.borrow_mut().extend(guard);
        Ok(extent)
    }

    fn expect_one_count_each(&self, counts: &[usize]) -> Result<()> {
        if counts.len() != self.ranks() {
            return Err(self.refuse(format_args!(
                "there are {} counts for {} ranks",
                counts.len(),
                self.ranks()
            )));
        }
        Ok(())
    }

    fn raw_stream(&self) -> Result<*mut c_void> {
        match (self.stream, self.communicator.device()) {
            (Some(stream), _) => self.expect_here("stream", stream.device()).map(|()| stream.as_raw()),
            (None, Device::Host) => Ok(ptr::null_mut()),
            (None, gpu) => {
                Err(self.refuse(format_args!("a rank on {gpu} needs a stream; name one with `on`")))
            }
        }
    }

    fn expect_here(&self, name: &str, device: Device) -> Result<()> {
        let here = self.communicator.device();
        if device != here {
            return Err(self.refuse(format_args!("the {name} is on {device}, but the rank is on {here}")));
        }
        Ok(())
    }

    fn refuse(&self, flaw: fmt::Arguments<'_>) -> Error {
        error!(InvalidArgument, "rank {} called {}: {flaw}", self.rank(), self.call)
    }
}
