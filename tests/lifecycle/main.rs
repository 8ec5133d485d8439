//! How communicators and processes end: exit, abort, dead ranks, mismatched calls and exhausted resources.
//!
//! Every rank runs in a child process, on the host or on the stand-in runtime, which aborts on any use
//! after its teardown and on any access to freed memory. Deadlines here only catch hangs; latencies that
//! convoke promises are printed.
#![allow(clippy::disallowed_methods, reason = "these tests play the user's program")]

mod aborts;
mod c_abi;
mod deaths;
mod driver;
mod exits;
mod forks;
mod holdings;
mod job;
mod long_calls;
mod machines;
mod mismatches;
mod order;
mod panics;
mod races;
mod rank;
mod resources;
mod reuse;
mod shortages;
mod stalls;
#[path = "../support/mod.rs"]
mod support;
mod windows;
