//! What the thread that calls `exit` does ahead of every exit handler.
//!
//! `exit` first destroys its thread's thread-locals, and then runs the handlers, last in, first out. So a
//! hook that a thread-local's destructor registers is the first handler to run. Every thread that uses
//! this crate has such a thread-local, proxies aside. If the thread merely ends, its hook waits for the
//! real exit, which costs 32 bytes.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::time::Duration;

use parking_lot::Mutex;

use crate::per_process::ForkLocal;
use crate::{barrier, epoch, fault, hooks, proxy, warm_up};

/// `exit` may come from a signal handler that interrupted the holder of the lock.
const LOCK_DEADLINE: Duration = Duration::from_millis(100);

type Listener = Box<dyn Fn() + Send>;

static LISTENERS: ForkLocal<Mutex<Vec<Listener>>> = ForkLocal::new();

thread_local! {
    static WATCH: Watch = const { Watch };
    // These two have no destructor, so they are still there at exit.
    static IS_WATCHED: Cell<bool> = const { Cell::new(false) };
    /// How many of the listeners have run on this thread.
    static TOLD: Cell<usize> = const { Cell::new(0) };
}

/// Has `listener` run once on the thread that calls `exit`, after the destructors of that thread's
/// thread-locals. It must not block. A forked child does not inherit it.
///
/// On a thread that has used this crate it runs ahead of all exit handlers, and on any other just ahead
/// of the barrier. Either way the gate is still open, unless another thread is exiting too.
pub fn on_exiting_thread(listener: impl Fn() + Send + 'static) {
    hooks::install();
    LISTENERS.get().lock().push(Box::new(listener));
}

/// Makes sure that the hook runs first if this thread calls `exit`.
#[inline]
pub(crate) fn watch() {
    #[cold]
    fn begin() {
        IS_WATCHED.set(true);
        if !proxy::is_proxy() && !fault::barrier_is_out() {
            WATCH.with(|_| ());
        }
    }
    if !IS_WATCHED.get() {
        begin();
    }
}

/// Runs the listeners that have not run on this thread. Only an exit handler may call this.
pub(crate) fn tell_listeners() {
    if let Some(listeners) = LISTENERS.get().try_lock_for(LOCK_DEADLINE) {
        listeners.iter().skip(TOLD.replace(listeners.len())).for_each(barrier::contain);
    }
}

struct Watch;

impl Drop for Watch {
    /// Leaves the gate open: the program's exit handlers may still have work for us.
    fn drop(&mut self) {
        extern "C" fn hook(_: c_int, _: *mut c_void) {
            if !epoch::is_exiting() {
                warm_up::finish_all();
            }
            tell_listeners();
        }
        // The end of the main thread is almost surely an exit, so it can wait before any handler starts.
        // SAFETY: neither call has preconditions.
        if unsafe { libc::syscall(libc::SYS_gettid) == libc::getpid().into() } {
            warm_up::finish_all();
        }
        if !epoch::is_exiting() {
            hooks::register(hook);
        }
    }
}
