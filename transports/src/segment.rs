//! Zeroed pages, private to this process or shared with others through a `memfd`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{NonNull, null_mut};

use convoke_proxy::fault;
use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// A mapping of whole pages. Nothing names it in any file system, so nothing is left after a kill.
#[derive(Debug)]
pub struct Segment {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a segment hands out only a raw pointer; its users order their own accesses.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    /// At least `len` bytes for this process alone: a forked child finds zeros.
    pub fn private(len: usize) -> io::Result<Self> {
        let len = whole_pages(len);
        fault::point("mmap")?;
        // SAFETY: a new mapping at an address of the kernel's choice aliases nothing.
        let start = unsafe { mm::mmap_anonymous(null_mut(), len, READ_WRITE, MapFlags::PRIVATE) }?;
        // Otherwise the first write after a fork may move this process to a copy of a page that a GPU has
        // pinned. A kernel too old for the advice leaves that to the GPU's driver.
        // SAFETY: the advice changes nothing in this process.
        let _ = unsafe { mm::madvise(start, len, Advice::LinuxWipeOnFork) };
        Ok(Self::adopt(start.cast(), len))
    }

    /// At least `len` bytes, and the descriptor with which another process can [`open`](Self::open) them.
    pub fn shared(len: usize) -> io::Result<(Self, OwnedFd)> {
        fault::point("memfd_create")?;
        let file = memfd_create("convoke", MemfdFlags::CLOEXEC)?;
        ftruncate(&file, whole_pages(len) as u64)?;
        Ok((Self::open(file.as_fd(), 0, len)?, file))
    }

    /// Maps `len` bytes of a peer's segment, from the page-aligned `offset`.
    pub fn open(file: BorrowedFd<'_>, offset: usize, len: usize) -> io::Result<Self> {
        let len = whole_pages(len);
        // Touching a page past the file's end would raise SIGBUS.
        if offset
            .checked_add(len)
            .is_none_or(|end| fstat(file).is_ok_and(|stat| end as u64 > stat.st_size as u64))
        {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the segment is shorter than announced"));
        }
        fault::point("mmap")?;
        // SAFETY: a new mapping at an address of the kernel's choice aliases no Rust value.
        let start = unsafe { mm::mmap(null_mut(), len, READ_WRITE, MapFlags::SHARED, file, offset as u64) }?;
        Ok(Self::adopt(start.cast(), len))
    }

    /// The first byte, which is page-aligned.
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The size in bytes: whole pages, and never zero.
    pub fn size(&self) -> usize {
        self.len
    }

    fn adopt(start: *mut u8, len: usize) -> Self {
        Self { start: NonNull::new(start).expect("mmap never picks address zero"), len }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that the constructor made, and its last owner is leaving.
        let _ = unsafe { mm::munmap(self.as_ptr().cast(), self.len) };
    }
}

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// `len` rounded up to at least one whole page.
pub fn whole_pages(len: usize) -> usize {
    len.max(1).next_multiple_of(rustix::param::page_size())
}
