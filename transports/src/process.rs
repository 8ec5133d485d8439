//! Reading another process's memory, which spares a large copy its trip through slots.

use std::io;

/// Copies `len` bytes from the address `from` in process `pid` to `to`.
///
/// Needs the right to trace that process. A bad `from` is an error, never a fault.
///
/// # Safety
/// `to` is writable for `len` bytes.
pub unsafe fn read_process(pid: u32, from: usize, to: *mut u8, len: usize) -> io::Result<()> {
    let mut done = 0;
    while done < len {
        let local = libc::iovec { iov_base: to.wrapping_add(done).cast(), iov_len: len - done };
        let remote = libc::iovec { iov_base: from.wrapping_add(done) as *mut _, iov_len: len - done };
        // SAFETY: the kernel writes only within `local`, for which the caller vouches.
        match unsafe { libc::process_vm_readv(pid as libc::pid_t, &local, 1, &remote, 1, 0) } {
            ..0 => return Err(io::Error::last_os_error()),
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => done += read as usize,
        }
    }
    Ok(())
}
