//! Every collective on typed buffers: each checks its lengths, and builds a request.

use super::site::Caller;
use super::{Buffer, BufferMut, Element};
use crate::error::Result;
use crate::number::Op;
use crate::request::Request;
use crate::uneven;

/// The calls that a rank can make.
///
/// | Called on | Buffers | A call returns |
/// |---|---|---|
/// | a host rank's [`Communicator`](crate::Communicator) | slices, arrays, vectors | when it has ended |
/// | [`communicator.on(&stream)`](crate::Communicator::on) | [`DeviceBuffer`](crate::DeviceBuffer)s | when it is queued |
/// | [`scope.with(&communicator)`](crate::Scope::with) | either | at once; the [`scope`](crate::scope) makes it |
///
/// All ranks must make the same collectives in the same order, and agree on lengths, types, operators and
/// roots. A *block* is one rank's part of a buffer; blocks lie end to end in rank order. `'b` is how long
/// buffers stay borrowed, which is past the call only in a scope.
///
/// ```
/// use convoke::{Collectives, Communicator, Device, Op};
///
/// fn work(communicator: Communicator) -> convoke::Result<()> {
///     let rank = communicator.rank();
///
///     let mut all = [0; 3];
///     communicator.all_gather(&[10 * rank as i32], &mut all)?;
///     assert_eq!(all, [0, 10, 20]);
///
///     let mut mine = [0];
///     communicator.reduce_scatter(&all, &mut mine, Op::Sum)?;
///     assert_eq!(mine, [30 * rank as i32]);
///
///     let mut text = [0; 6];
///     communicator.all_gather_uneven(["gat", "", "her"][rank].as_bytes(), &mut text, &[3, 0, 3])?;
///     assert_eq!(&text, b"gather");
///     Ok(())
/// }
///
/// let ranks = Communicator::threads(&[Device::Host; 3])?;
/// let threads: Vec<_> = ranks.into_iter().map(|rank| std::thread::spawn(|| work(rank))).collect();
/// threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
/// # Ok::<(), convoke::Error>(())
/// ```
///
/// # Errors
///
/// A wrong length, device, root or operator is an [`InvalidArgument`](crate::ErrorKind::InvalidArgument): the
/// call is not made, and the communicator stays usable. A communicator that fails, or has failed, gives its
/// first cause, and the output may then hold anything.
pub trait Collectives<'b>: Caller<'b> {
    /// Every rank gets the reduction of all inputs.
    fn all_reduce<T: Element>(
        &self,
        input: &'b (impl Buffer<T> + ?Sized),
        output: &'b mut (impl BufferMut<T> + ?Sized),
        op: Op,
    ) -> Result<()> {
        let site = self.site("all_reduce");
        let (input, output) = (site.input(input)?, site.output(output)?);
        site.expect_len("output", output, input.len)?;
        let request = Request::all_reduce(input.start, output.start, input.len, T::DATA_TYPE, op);
        // SAFETY: the request lies within the buffers.
        unsafe { site.make(&[request]) }
    }

    /// Every rank's buffer becomes the reduction of all.
    fn all_reduce_in_place<T: Element>(
        &self,
        buffer: &'b mut (impl BufferMut<T> + ?Sized),
        op: Op,
    ) -> Result<()> {
        let site = self.site("all_reduce_in_place");
        let buffer = site.output(buffer)?;
        let request = Request::all_reduce(buffer.start, buffer.start, buffer.len, T::DATA_TYPE, op);
        // SAFETY: the request lies within the buffers.
        unsafe { site.make(&[request]) }
    }

    /// Block `r` of every output becomes the input of rank `r`.
    fn all_gather<T: Element>(
        &self,
        input: &'b (impl Buffer<T> + ?Sized),
        output: &'b mut (impl BufferMut<T> + ?Sized),
    ) -> Result<()> {
        let site = self.site("all_gather");
        let (input, output) = (site.input(input)?, site.output(output)?);
        site.expect_blocks("output", output, input.len)?;
        let request = Request::all_gather(input.start, output.start, input.len, T::DATA_TYPE);
        // SAFETY: the request lies within the buffers.
        unsafe { site.make(&[request]) }
    }

    /// Block `r` of every buffer becomes what it is on rank `r`.
    fn all_gather_in_place<T: Element>(&self, buffer: &'b mut (impl BufferMut<T> + ?Sized)) -> Result<()> {
        let site = self.site("all_gather_in_place");
        let buffer = site.output(buffer)?;
        let count = site.block_len("buffer", buffer)?;
        let own = buffer.at::<T>(site.rank() * count);
        let request = Request::all_gather(own, buffer.start, count, T::DATA_TYPE);
        // SAFETY: the request lies within the buffers.
        unsafe { site.make(&[request]) }
    }

    /// As [`all_gather`](Self::all_gather), where block `r` has `counts[r]` elements.
    fn all_gather_uneven<T: Element>(
        &self,
        input: &'b (impl Buffer<T> + ?Sized),
        output: &'b mut (impl BufferMut<T> + ?Sized),
        counts: &[usize],
    ) -> Result<()> {
        let site = self.site("all_gather_uneven");
        let (input, output) = (site.input(input)?, site.output(output)?);
        site.expect_counts(("output", output), ("input", input), counts)?;
        let requests =
            uneven::all_gather(site.communicator, input.start, output.start, counts, T::DATA_TYPE)?;
        // SAFETY: the requests lie within the buffers.
        unsafe { site.make(&requests) }
    }

    /// Rank `r` gets block `r` of the reduction of all inputs.
    fn reduce_scatter<T: Element>(
        &self,
        input: &'b (impl Buffer<T> + ?Sized),
        output: &'b mut (impl BufferMut<T> + ?Sized),
        op: Op,
    ) -> Result<()> {
        let site = self.site("reduce_scatter");
        let (input, output) = (site.input(input)?, site.output(output)?);
        site.expect_blocks("input", input, output.len)?;
        let request = Request::reduce_scatter(input.start, output.start, output.len, T::DATA_TYPE, op);
        // SAFETY: the request lies within the buffers.
        unsafe { site.make(&[request]) }
    }

    /// On rank `r`, block `r` becomes the reduction of that block of all buffers.
    fn reduce_scatter_in_place<T: Element>(
        &self,
        buffer: &'b mut (impl BufferMut<T> + ?Sized),
        op: Op,
    ) -> Result<()> {
        let site = self.site("reduce_scatter_in_place");
        let buffer = site.output(buffer)?;
        let count = site.block_len("buffer", buffer)?;
        let own = buffer.at::<T>(site.rank() * count);
        let request = Request::reduce_scatter(buffer.start, own, count, T::DATA_TYPE, op);
        // SAFETY: the request lies within the buffers.
        unsafe { site.make(&[request]) }
    }

    /// As [`reduce_scatter`](Self::reduce_scatter), where block `r` has `counts[r]` elements.
    fn reduce_scatter_uneven<T: Element>(
        &self,
        input: &'b (impl Buffer<T> + ?Sized),
        output: &'b mut (impl BufferMut<T> + ?Sized),
        counts: &[usize],
        op: Op,
    ) -> Result<()> {
        let site = self.site("reduce_scatter_uneven");
        let (input, output) = (site.input(input)?, site.output(output)?);
        site.expect_counts(("input", input), ("output", output), counts)?;
        let requests =
            uneven::reduce_scatter(site.communicator, input.start, output.start, counts, T::DATA_TYPE, op)?;
        // SAFETY: the requests lie within the buffers.
        unsafe { site.make(&requests) }
    }

    /// Every rank's buffer becomes the root's.
    fn broadcast<T: Element>(&self, buffer: &'b mut (impl BufferMut<T> + ?Sized), root: usize) -> Result<()> {
        let site = self.site("broadcast");
        let buffer = site.output(buffer)?;
        let request = Request::broadcast(buffer.start, buffer.start, buffer.len, T::DATA_TYPE, root);
        // SAFETY: the request lies within the buffers.
        unsafe { site.make(&[request]) }
    }

    /// The root gets the reduction of all inputs. The other ranks' outputs are not used, and may be empty.
    fn reduce<T: Element>(
        &self,
        input: &'b (impl Buffer<T> + ?Sized),
        output: &'b mut (impl BufferMut<T> + ?Sized),
        op: Op,
        root: usize,
    ) -> Result<()> {
        let site = self.site("reduce");
        let (input, output) = (site.input(input)?, site.output(output)?);
        if site.rank() == root {
            site.expect_len("output", output, input.len)?;
        }
        let request = Request::reduce(input.start, output.start, input.len, T::DATA_TYPE, op, root);
        // SAFETY: the request lies within the buffers.
        unsafe { site.make(&[request]) }
    }

    /// The root's buffer becomes the reduction of all.
    fn reduce_in_place<T: Element>(
        &self,
        buffer: &'b mut (impl BufferMut<T> + ?Sized),
        op: Op,
        root: usize,
    ) -> Result<()> {
        let site = self.site("reduce_in_place");
        let buffer = site.output(buffer)?;
        let request = Request::reduce(buffer.start, buffer.start, buffer.len, T::DATA_TYPE, op, root);
        // SAFETY: the request lies within the buffers.
        unsafe { site.make(&[request]) }
    }

    /// Block `j` of the input of rank `i` becomes block `i` of the output of rank `j`.
    fn all_to_all<T: Element>(
        &self,
        input: &'b (impl Buffer<T> + ?Sized),
        output: &'b mut (impl BufferMut<T> + ?Sized),
    ) -> Result<()> {
        let site = self.site("all_to_all");
        let (input, output) = (site.input(input)?, site.output(output)?);
        let count = site.block_len("input", input)?;
        site.expect_len("output", output, input.len)?;
        let request = Request::all_to_all(input.start, output.start, count, T::DATA_TYPE);
        // SAFETY: the request lies within the buffers.
        unsafe { site.make(&[request]) }
    }

    /// As [`all_to_all`](Self::all_to_all), with one buffer. The rank keeps a copy of it while the call runs.
    fn all_to_all_in_place<T: Element>(&self, buffer: &'b mut (impl BufferMut<T> + ?Sized)) -> Result<()> {
        let site = self.site("all_to_all_in_place");
        let buffer = site.output(buffer)?;
        let request =
            Request::all_to_all(buffer.start, buffer.start, site.block_len("buffer", buffer)?, T::DATA_TYPE);
        // SAFETY: the request lies within the buffer.
        unsafe { site.make(&[request]) }
    }

    /// Block `r` of the root's output becomes the input of rank `r`. The other ranks' outputs are not used,
    /// and may be empty.
    fn gather<T: Element>(
        &self,
        input: &'b (impl Buffer<T> + ?Sized),
        output: &'b mut (impl BufferMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        let site = self.site("gather");
        let (input, output) = (site.input(input)?, site.output(output)?);
        if site.rank() == root {
            site.expect_blocks("output", output, input.len)?;
        }
        let request = Request::gather(input.start, output.start, input.len, T::DATA_TYPE, root);
        // SAFETY: the request lies within the buffers.
        unsafe { site.make(&[request]) }
    }

    /// Rank `r` gets block `r` of the root's input. The other ranks' inputs are not used, and may be empty.
    fn scatter<T: Element>(
        &self,
        input: &'b (impl Buffer<T> + ?Sized),
        output: &'b mut (impl BufferMut<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        let site = self.site("scatter");
        let (input, output) = (site.input(input)?, site.output(output)?);
        if site.rank() == root {
            site.expect_blocks("input", input, output.len)?;
        }
        let request = Request::scatter(input.start, output.start, output.len, T::DATA_TYPE, root);
        // SAFETY: the request lies within the buffers.
        unsafe { site.make(&[request]) }
    }

    /// Ends on no rank before all have started it.
    fn barrier(&self) -> Result<()> {
        // SAFETY: it has no buffers.
        unsafe { self.site("barrier").make(&[Request::barrier()]) }
    }

    /// Sends to `peer`, whose next receive from this rank must agree in length and type.
    ///
    /// It may wait for that receive. So ranks that send to each other, or to themselves, put the sends and
    /// the receives in one [`scope`](crate::scope).
    fn send<T: Element>(&self, input: &'b (impl Buffer<T> + ?Sized), peer: usize) -> Result<()> {
        let site = self.site("send");
        let input = site.input(input)?;
        let request = Request::send(input.start, input.len, T::DATA_TYPE, peer);
        // SAFETY: the request lies within the buffer.
        unsafe { site.make(&[request]) }
    }

    /// Receives what `peer` sends next to this rank.
    fn receive<T: Element>(&self, output: &'b mut (impl BufferMut<T> + ?Sized), peer: usize) -> Result<()> {
        let site = self.site("receive");
        let output = site.output(output)?;
        let request = Request::receive(output.start, output.len, T::DATA_TYPE, peer);
        // SAFETY: the request lies within the buffer.
        unsafe { site.make(&[request]) }
    }
}
