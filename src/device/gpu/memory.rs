//! Memory that a GPU's kernels can address: its own, pinned pages of ours, or another process's.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::time::Duration;

use convoke_transports::Segment;

use super::driver_proxy::{self, Turn};
use super::mapping::{self, IpcHandle, Mapping};
use super::table::{Handle, OUT_OF_MEMORY, call, fetch};
use super::{Gpu, RawStream, Vendor};
use crate::error::{Result, error};

/// Drivers carve smaller allocations out of blocks of this size, and an export shares the whole block.
const EXPORT_UNIT: usize = 2 << 20;

/// How long an allocation that found no room waits for deferred frees.
const PATIENCE: Duration = Duration::from_secs(2);

/// Whose writes a running kernel must see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Coherence {
    /// Those of its own GPU.
    Device,
    /// Those of peers too: for flags and slots. Comes in units of 2 MiB, so that it can be exported.
    System,
}

/// A range of addresses on one GPU. When it is dropped, the driver proxy releases it.
pub(crate) struct Memory {
    gpu: Arc<Gpu>,
    address: Handle,
    len: usize,
    origin: Origin,
}

enum Origin {
    /// `kept` is relaxed: the drop of the last `Arc` orders it.
    Allocated {
        serial: u64,
        kept: AtomicBool,
    },
    Pinned {
        pages: Arc<Segment>,
        _mapping: Mapping,
    },
    Imported {
        _mapping: Mapping,
    },
}

impl Gpu {
    /// `len` bytes, which are zero by the time that this returns.
    pub fn allocate(self: &Arc<Self>, len: usize, coherence: Coherence) -> Result<Memory> {
        let attempt = || {
            self.context.try_relaxed(|runtime| match coherence {
                Coherence::Device => {
                    // SAFETY: an address is 64 bits wide.
                    fetch(|address| unsafe { call!(runtime, allocate(address, len.max(1))) })
                }
                Coherence::System => {
                    call!(runtime, allocate_coherent(len.max(1).next_multiple_of(EXPORT_UNIT)))
                }
            })
        };
        // Drivers round sizes up, and not all of them check for overflow.
        if isize::try_from(len).is_err() {
            return Err(self.out_of_memory(len));
        }
        let address = match attempt() {
            Err(failure) if failure.is(OUT_OF_MEMORY) && driver_proxy::catch_up(PATIENCE) => attempt(),
            outcome => outcome,
        };
        let address = address.map_err(|failure| {
            if failure.is(OUT_OF_MEMORY) { self.out_of_memory(len) } else { failure.on(self.device()) }
        })?;

        let memory = Memory {
            gpu: self.clone(),
            address,
            len,
            origin: Origin::Allocated { serial: mapping::serial(), kept: AtomicBool::new(false) },
        };
        let stream = self.own_stream().handle();
        // SAFETY: the range was just allocated, and the stream is ours.
        self.context.relaxed(|runtime| unsafe {
            call!(runtime, fill(address, 0, len.max(1), stream))?;
            call!(runtime, stream_synchronize(stream))
        })?;
        Ok(memory)
    }

    /// Lets kernels address `pages`, which any number of GPUs and ranks may pin.
    pub fn pin(self: &Arc<Self>, pages: Arc<Segment>) -> Result<Memory> {
        let (_mapping, address) = Mapping::pin(&self.context, &pages)?;
        Ok(Memory {
            gpu: self.clone(),
            address,
            len: pages.size(),
            origin: Origin::Pinned { pages, _mapping },
        })
    }

    /// Whether `address` is in a plain allocation, which any GPU with peer access reaches. Memory from a pool,
    /// or that the program has mapped itself, is reached only by the GPUs that the program has named.
    #[inline]
    pub fn is_plain(&self, address: u64) -> Result<bool> {
        self.context.run(|runtime| call!(runtime, is_plain(Handle(address))))
    }

    /// What another process needs to import the user's allocation around `range`, and the range's offset in it.
    pub fn export_range(&self, range: &Range<u64>) -> Result<(IpcHandle, u64)> {
        let (mut start, mut len) = (Handle::NULL, 0);
        let bytes = self.context.relaxed(|runtime| {
            // SAFETY: the results are an address and a `size_t`, and the driver checks the address given.
            unsafe { call!(runtime, address_range(&raw mut start, &raw mut len, Handle(range.start))) }?;
            // SAFETY: as above.
            fetch(|bytes| unsafe { call!(runtime, ipc_export(bytes, start)) })
        })?;
        if range.end > start.0 + len as u64 {
            return Err(error!(InvalidArgument, "the window reaches past the end of its allocation"));
        }
        Ok((IpcHandle::new(bytes, len, mapping::serial()), range.start - start.0))
    }

    /// Maps what another process exported. Any number of this process's ranks may do so.
    pub fn import(self: &Arc<Self>, handle: &IpcHandle) -> Result<Memory> {
        let (_mapping, address) = Mapping::import(&self.context, handle)?;
        Ok(Memory { gpu: self.clone(), address, len: handle.size(), origin: Origin::Imported { _mapping } })
    }
}

impl Memory {
    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.gpu
    }

    /// The first byte, as the GPU's kernels address it.
    pub fn address(&self) -> u64 {
        self.address.0
    }

    pub fn size(&self) -> usize {
        self.len
    }

    /// Copies `bytes` in, waiting for none of the user's streams.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let Origin::Pinned { pages, .. } = &self.origin else {
            return self.write_on(self.gpu.own_stream(), offset, bytes);
        };
        self.range(offset, bytes.len())?;
        // SAFETY: the range lies in the pages, to which Rust code holds no plain reference.
        unsafe { pages.as_ptr().add(offset).copy_from(bytes.as_ptr(), bytes.len()) };
        // Pairs with the system-scope acquire of the kernel that reads them.
        fence(SeqCst);
        Ok(())
    }

    /// Copies `bytes` out, waiting for none of the user's streams.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let Origin::Pinned { pages, .. } = &self.origin else {
            // HIP copies a few bytes with the CPU, and writes the GPU's cache back first only if the same
            // stream has run a kernel. Without this one, a count that other streams keep could stay stale.
            if self.gpu.info().vendor == Vendor::Hip {
                self.gpu.probe(None, 0, 0, 0, None)?;
            }
            return self.read_on(self.gpu.own_stream(), offset, bytes);
        };
        self.range(offset, bytes.len())?;
        // Pairs with the system-scope release of the kernel that wrote them.
        fence(SeqCst);
        // SAFETY: the range lies in the pages, and any bytes are valid.
        unsafe { pages.as_ptr().add(offset).copy_to(bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    /// What another process needs to import this allocation.
    pub fn export(&self) -> Result<IpcHandle> {
        let Origin::Allocated { serial, .. } = self.origin else {
            return Err(error!(Internal, "only a GPU's own memory can be exported"));
        };
        let bytes = self.gpu.context.relaxed(|runtime| {
            // SAFETY: the address is the start of a live allocation.
            fetch(|bytes| unsafe { call!(runtime, ipc_export(bytes, self.address)) })
        })?;
        Ok(IpcHandle::new(bytes, self.len, serial))
    }

    /// Keeps the addresses valid for the life of the process.
    pub(super) fn never_release(self: &Arc<Self>) {
        match &self.origin {
            // Unlike a leaked reference, this lets a shutdown release the rest of the GPU.
            Origin::Allocated { kept, .. } => kept.store(true, Relaxed),
            _ => std::mem::forget(self.clone()),
        }
    }

    /// `stream` must not be capturing, or a graph would keep the address of `bytes`.
    pub(super) fn write_on(&self, stream: RawStream, offset: usize, bytes: &[u8]) -> Result<()> {
        let (target, source, len) =
            (self.range(offset, bytes.len())?, Handle::of(bytes.as_ptr()), bytes.len());
        if len == 0 {
            return Ok(());
        }
        // SAFETY: both ranges are valid until the copy has been waited for.
        self.gpu.context.relaxed(|runtime| unsafe {
            call!(runtime, copy_in(target, source, len, stream.handle()))?;
            call!(runtime, stream_synchronize(stream.handle()))
        })
    }

    /// As [`write_on`](Self::write_on).
    pub(super) fn read_on(&self, stream: RawStream, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (source, target, len) =
            (self.range(offset, bytes.len())?, Handle::of(bytes.as_mut_ptr()), bytes.len());
        if len == 0 {
            return Ok(());
        }
        // SAFETY: both ranges are valid until the copy has been waited for.
        self.gpu.context.relaxed(|runtime| unsafe {
            call!(runtime, copy_out(target, source, len, stream.handle()))?;
            call!(runtime, stream_synchronize(stream.handle()))
        })
    }

    fn range(&self, offset: usize, len: usize) -> Result<Handle> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(error!(Internal, "{len} bytes at offset {offset} do not fit in {}", self.len));
        }
        Ok(Handle(self.address.0 + offset as u64))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if matches!(&self.origin, Origin::Allocated { kept, .. } if !kept.load(Relaxed)) {
            let address = self.address;
            // SAFETY: the allocation's one owner is gone, and the driver proxy waits for our kernels.
            driver_proxy::defer(&self.gpu.context, Turn::Free, move |runtime| unsafe {
                call!(runtime, free(address))
            });
        }
    }
}
