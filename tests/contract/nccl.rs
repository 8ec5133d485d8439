//! The C functions, from the library that these tests link.
//!
//! They are declared safe since handles are checked, and the tests' buffers outlive all calls on them.

use std::ffi::{CStr, c_char, c_int};

use crate::runtime::{Stream, Words};

pub const UINT32: c_int = 3;
pub const FLOAT32: c_int = 7;
pub const SUM: c_int = 0;
pub const NO_COLOR: c_int = -1;
pub const SHRINK_ABORT: c_int = 1;
pub const SUSPEND_MEM: c_int = 1;
pub const SYMMETRIC: c_int = 1;
pub const HOST_SCALAR: c_int = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Comm(usize);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Id(pub [u8; 128]);

#[must_use]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Code(c_int);

/// `ncclConfig_t` of NCCL 2.32.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: u32,
    version: u32,
    pub blocking: c_int,
    unset: [c_int; 3],
    net_name: usize,
    also_unset: [c_int; 2],
    pub name: *const c_char,
    rest: [c_int; 15],
}

/// `ncclCommMemStat_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum Figure {
    Suspendable,
    IsSuspended,
    Persistent,
    Total,
}

#[rustfmt::skip]
unsafe extern "C" {
    pub safe fn ncclGetUniqueId(id: &mut Id) -> Code;
    pub safe fn ncclCommInitRankConfig(comm: &mut Comm, ranks: c_int, id: Id, rank: c_int, config: Option<&Config>) -> Code;
    pub safe fn ncclCommSplit(comm: Comm, color: c_int, key: c_int, new: &mut Comm, config: Option<&Config>) -> Code;
    pub safe fn ncclCommShrink(comm: Comm, excluded: &c_int, count: c_int, new: &mut Comm, config: &Config, flags: c_int) -> Code;
    pub safe fn ncclCommGetUniqueId(comm: Comm, id: &mut Id) -> Code;
    pub safe fn ncclCommGrow(comm: Comm, ranks: c_int, id: Option<&Id>, rank: c_int, new: &mut Comm, config: &Config) -> Code;
    pub safe fn ncclCommRevoke(comm: Comm, flags: c_int) -> Code;
    pub safe fn ncclCommAbort(comm: Comm) -> Code;
    pub safe fn ncclCommDestroy(comm: Comm) -> Code;
    pub safe fn ncclCommUserRank(comm: Comm, rank: &mut c_int) -> Code;
    pub safe fn ncclCommCount(comm: Comm, ranks: &mut c_int) -> Code;
    safe fn ncclCommGetAsyncError(comm: Comm, state: &mut Code) -> Code;
    safe fn ncclGetLastError(comm: Comm) -> *const c_char;

    pub safe fn ncclMemAlloc(buffer: &mut Words, bytes: usize) -> Code;
    pub safe fn ncclMemFree(buffer: Words) -> Code;
    pub safe fn ncclCommRegister(comm: Comm, buffer: Words, bytes: usize, handle: &mut usize) -> Code;
    pub safe fn ncclCommDeregister(comm: Comm, handle: usize) -> Code;
    pub safe fn ncclCommWindowRegister(comm: Comm, buffer: Words, bytes: usize, window: &mut usize, flags: c_int) -> Code;
    pub safe fn ncclCommWindowDeregister(comm: Comm, window: usize) -> Code;
    pub safe fn ncclCommSuspend(comm: Comm, flags: c_int) -> Code;
    pub safe fn ncclCommResume(comm: Comm) -> Code;
    safe fn ncclCommMemStats(comm: Comm, which: Figure, value: &mut u64) -> Code;
    pub safe fn ncclRedOpCreatePreMulSum(op: &mut c_int, scalar: &f32, kind: c_int, residence: c_int, comm: Comm) -> Code;
    pub safe fn ncclRedOpDestroy(op: c_int, comm: Comm) -> Code;

    safe fn ncclGroupStart() -> Code;
    safe fn ncclGroupEnd() -> Code;
    pub safe fn ncclAllReduce(input: Words, output: Words, count: usize, kind: c_int, op: c_int, comm: Comm, stream: Stream) -> Code;
    pub safe fn ncclReduceScatter(input: Words, output: Words, count: usize, kind: c_int, op: c_int, comm: Comm, stream: Stream) -> Code;
    pub safe fn ncclReduce(input: Words, output: Words, count: usize, kind: c_int, op: c_int, root: c_int, comm: Comm, stream: Stream) -> Code;
    pub safe fn ncclAllGather(input: Words, output: Words, count: usize, kind: c_int, comm: Comm, stream: Stream) -> Code;
    pub safe fn ncclAlltoAll(input: Words, output: Words, count: usize, kind: c_int, comm: Comm, stream: Stream) -> Code;
    pub safe fn ncclBroadcast(input: Words, output: Words, count: usize, kind: c_int, root: c_int, comm: Comm, stream: Stream) -> Code;
    pub safe fn ncclBcast(buffer: Words, count: usize, kind: c_int, root: c_int, comm: Comm, stream: Stream) -> Code;
    safe fn ncclSend(input: Words, count: usize, kind: c_int, peer: c_int, comm: Comm, stream: Stream) -> Code;
    safe fn ncclRecv(output: Words, count: usize, kind: c_int, peer: c_int, comm: Comm, stream: Stream) -> Code;
}

#[track_caller]
pub fn group(calls: impl FnOnce()) {
    ncclGroupStart().ok();
    calls();
    ncclGroupEnd().ok();
}

fn last_error() -> String {
    // SAFETY: the text is a C string that stays valid for ever.
    unsafe { CStr::from_ptr(ncclGetLastError(Comm::NULL)) }.to_string_lossy().into_owned()
}

impl Code {
    pub const INVALID_USAGE: Self = Self(5);
    pub const IN_PROGRESS: Self = Self(7);

    #[track_caller]
    pub fn ok(self) {
        assert_eq!(self.0, 0, "{}", last_error());
    }
}

impl Config {
    /// `NCCL_CONFIG_INITIALIZER`.
    pub fn new() -> Self {
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 23203,
            blocking: c_int::MIN,
            unset: [c_int::MIN; 3],
            net_name: 0,
            also_unset: [c_int::MIN; 2],
            name: std::ptr::null(),
            rest: [c_int::MIN; 15],
        }
    }
}

impl Comm {
    pub const NULL: Self = Self(0);

    pub fn state(self) -> Code {
        let mut state = Code::default();
        ncclCommGetAsyncError(self, &mut state).ok();
        state
    }

    pub fn failure(self) -> Option<String> {
        (self.state().0 != 0).then(last_error)
    }

    pub fn figure(self, which: Figure) -> usize {
        let mut value = 0;
        ncclCommMemStats(self, which, &mut value).ok();
        value as usize
    }

    /// Null for a rank that is not `a_member`.
    #[track_caller]
    pub fn split(self, a_member: bool, key: c_int) -> Self {
        let mut child = Self::NULL;
        ncclCommSplit(self, if a_member { 0 } else { NO_COLOR }, key, &mut child, None).ok();
        child
    }

    #[track_caller]
    pub fn sum(self, input: Words, output: Words, count: usize, stream: Stream) {
        ncclAllReduce(input, output, count, UINT32, SUM, self, stream).ok();
    }

    #[track_caller]
    pub fn send(self, input: Words, count: usize, peer: usize, stream: Stream) {
        ncclSend(input, count, UINT32, peer as c_int, self, stream).ok();
    }

    #[track_caller]
    pub fn receive(self, output: Words, count: usize, peer: usize, stream: Stream) {
        ncclRecv(output, count, UINT32, peer as c_int, self, stream).ok();
    }
}
