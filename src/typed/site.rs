//! Where a call is made, and the checks that only types allow: of devices and of lengths.

use std::cell::RefCell;
use std::ffi::c_void;
use std::{fmt, ptr};

use super::buffer::Span;
use super::{Buffer, BufferMut, Collectives, Element};
use crate::communicator::Communicator;
use crate::device::Device;
use crate::device::gpu::Stream;
use crate::error::{Error, Result, error};
use crate::group::Group;
use crate::request::Request;

/// A GPU rank with the stream that its [`Collectives`] go on. [`Communicator::on`] makes one.
#[derive(Clone, Copy, Debug)]
pub struct OnStream<'a> {
    communicator: &'a Communicator,
    stream: &'a Stream,
}

impl Communicator {
    /// This rank's calls on `stream`, which must be on its GPU.
    ///
    /// They return once they are queued. Their buffers may be passed on or dropped at once.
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

/// Has a site, where buffers that are borrowed for `'b` are safe to use. Unnameable outside, which seals
/// [`Collectives`].
pub trait Caller<'b> {
    /// `call` names the collective in errors.
    fn site(&self, call: &'static str) -> Site<'_>;
}

/// Host calls have ended on return.
impl Caller<'_> for Communicator {
    fn site(&self, call: &'static str) -> Site<'_> {
        Site { call, communicator: self, stream: None, group: None }
    }
}

/// A [`DeviceBuffer`](crate::DeviceBuffer)'s memory outlives the kernels that use it, and the host has no
/// reference to it.
impl Caller<'_> for OnStream<'_> {
    fn site(&self, call: &'static str) -> Site<'_> {
        Site { stream: Some(self.stream), ..self.communicator.site(call) }
    }
}

impl Collectives<'_> for Communicator {}
impl Collectives<'_> for OnStream<'_> {}

/// One call in the making.
pub struct Site<'a> {
    pub(super) call: &'static str,
    pub(super) communicator: &'a Communicator,
    pub(super) stream: Option<&'a Stream>,
    /// Takes the call, if it is not to be made at once.
    pub(super) group: Option<&'a RefCell<Group>>,
}

impl Site<'_> {
    pub(super) fn rank(&self) -> usize {
        self.communicator.rank()
    }

    pub(super) fn ranks(&self) -> usize {
        self.communicator.ranks()
    }

    pub(super) fn input<T: Element>(&self, buffer: &(impl Buffer<T> + ?Sized)) -> Result<Span> {
        let span = buffer.span();
        self.expect_here("input", span.device).map(|()| span)
    }

    pub(super) fn output<T: Element>(&self, buffer: &mut (impl BufferMut<T> + ?Sized)) -> Result<Span> {
        let span = buffer.span_mut();
        self.expect_here("output", span.device).map(|()| span)
    }

    /// Fails unless the buffer called `name` has `wanted` elements.
    pub(super) fn expect_len(&self, name: &str, span: Span, wanted: usize) -> Result<()> {
        if span.len != wanted {
            return Err(
                self.refuse(format_args!("the {name} has {} elements, and must have {wanted}", span.len))
            );
        }
        Ok(())
    }

    /// As [`expect_len`](Self::expect_len), for a block of `count` elements for each rank.
    pub(super) fn expect_blocks(&self, name: &str, span: Span, count: usize) -> Result<()> {
        self.expect_len(name, span, count.saturating_mul(self.ranks()))
    }

    /// As [`expect_len`](Self::expect_len), for the buffers of all blocks and of this rank's.
    pub(super) fn expect_counts(
        &self,
        whole: (&str, Span),
        own: (&str, Span),
        counts: &[usize],
    ) -> Result<()> {
        if counts.len() != self.ranks() {
            return Err(self.refuse(format_args!(
                "there are {} counts for {} ranks",
                counts.len(),
                self.ranks()
            )));
        }
        self.expect_len(own.0, own.1, counts[self.rank()])?;
        self.expect_len(whole.0, whole.1, counts.iter().fold(0, |sum, &count| count.saturating_add(sum)))
    }

    /// The count of one block, in a buffer that has one for each rank.
    pub(super) fn block_len(&self, name: &str, span: Span) -> Result<usize> {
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
    /// They lie within buffers that this site has checked, and that are borrowed for its caller's `'b`.
    pub(super) unsafe fn make(&self, requests: &[Request]) -> Result<()> {
        let stream = self.raw_stream()?;
        let push_to = |group: &mut Group| {
            // SAFETY: by the caller's word, and by what each `Caller` says of `'b`.
            requests.iter().try_for_each(|&request| unsafe { group.push(self.communicator, request, stream) })
        };
        match (self.group, requests) {
            (Some(group), _) => push_to(&mut group.borrow_mut()),
            // SAFETY: as above.
            (None, &[request]) => unsafe { self.communicator.submit(request, stream) },
            (None, _) => {
                let mut group = Group::new();
                push_to(&mut group)?;
                group.run()
            }
        }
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
