//! The C functions, from the library that these tests link, so that a sanitizer sees inside them.

use std::ffi::{c_int, c_void};

pub type Handle = usize;

pub const SUCCESS: c_int = 0;
pub const INVALID_ARGUMENT: c_int = 4;
pub const REMOTE_ERROR: c_int = 6;
pub const FLOAT: c_int = 7;

#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

unsafe extern "C" {
    pub safe fn ncclCommInitRank(comm: &mut Handle, ranks: c_int, id: UniqueId, rank: c_int) -> c_int;
    pub fn ncclCommWindowRegister(
        comm: Handle,
        start: *mut f32,
        bytes: usize,
        window: &mut Handle,
        flags: c_int,
    ) -> c_int;
    pub safe fn ncclMemAlloc(address: &mut usize, bytes: usize) -> c_int;
    pub safe fn ncclMemFree(address: usize) -> c_int;
    pub fn ncclCommInitAll(comms: *mut Handle, count: c_int, devices: *const c_int) -> c_int;
    pub fn ncclCommSplit(
        comm: Handle,
        color: c_int,
        key: c_int,
        new: *mut Handle,
        config: *const u8,
    ) -> c_int;
    pub fn ncclAllReduce(
        input: *const f32,
        output: *mut f32,
        count: usize,
        data_type: c_int,
        op: c_int,
        comm: Handle,
        stream: *mut c_void,
    ) -> c_int;
    pub fn ncclCommGetAsyncError(comm: Handle, result: &mut c_int) -> c_int;
    pub fn convokeGroupEndAsync(request: &mut Handle) -> c_int;
    pub safe fn convokeRequestWait(request: Handle) -> c_int;
    pub safe fn ncclGroupStart() -> c_int;
    pub safe fn ncclCommAbort(comm: Handle) -> c_int;
    pub safe fn ncclCommDestroy(comm: Handle) -> c_int;
    pub safe fn convokeShutdown() -> c_int;
}
