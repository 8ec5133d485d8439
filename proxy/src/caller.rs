//! Whether a runtime's record of the calling thread is known to be alive.
//!
//! HIP frees that record in a thread-local's destructor, and uses it afterwards all the same. Programs release
//! their communicators in just such places: in the destructors of older thread-locals, and in exit handlers.

use std::cell::Cell;

use crate::{exiting_thread, proxy};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// It has not passed the gate. It may have called a runtime by itself, and be in `exit` by now.
    Unknown,
    Alive,
    /// Its thread-locals are being destroyed, or have been.
    Ending,
}

thread_local! {
    static STAGE: Cell<Stage> = const { Cell::new(Stage::Unknown) };
    /// It is made no earlier than the runtime's record, but for the call that makes both. So it is destroyed
    /// before any thread-local of the program that outlives the record.
    static SENTINEL: Sentinel = const { Sentinel };
}

/// Whether this thread has made a driver call before, and has not begun to end since. If not, what a
/// destructor has to ask of a driver is better asked by a proxy.
pub fn is_live_caller() -> bool {
    STAGE.get() == Stage::Alive || proxy::is_proxy()
}

/// Notes that this thread is about to call a driver.
#[inline]
pub(crate) fn note_call() {
    #[cold]
    fn note_first() {
        STAGE.set(Stage::Alive);
        exiting_thread::watch();
        if !proxy::is_proxy() {
            SENTINEL.with(|_| ());
        }
    }
    if STAGE.get() == Stage::Unknown {
        note_first();
    }
}

struct Sentinel;

impl Drop for Sentinel {
    fn drop(&mut self) {
        STAGE.set(Stage::Ending);
    }
}
