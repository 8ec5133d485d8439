//! Gives the thread that calls `exit` a working HIP.
//!
//! HIP keeps a record of each thread in C++ thread-locals. `exit` destroys those of its own thread first,
//! and the exit handlers then use what is left. In HIP 6.3.3 a `unique_ptr` owns the record of every
//! thread but the one that loaded HIP (rocclr/thread/thread.cpp), and the runtime's static destructor
//! deletes the exiting thread's record a second time. A thread that has never called HIP has no record,
//! and that destructor needs one to wait for a lock.
//!
//! So the exiting thread's copy of HIP's thread-locals is set back to that of a new thread. A call to
//! HIP then makes a new record, which no thread-local's destructor is left to free.

use std::ffi::c_int;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use convoke_proxy::{Gated, LoadError, Lookup, on_exiting_thread};

use super::{HAD_GPUS, Vendor};

/// These are not called through the runtime's table, which a shutdown drops. There a first call would also
/// move the barrier ahead of the program's exit handlers.
struct Functions {
    get_device: unsafe extern "C" fn(*mut c_int) -> c_int,
    set_device: unsafe extern "C" fn(c_int) -> c_int,
}

/// Arranges that for `library`, which is loaded. Call this in a warm-up, so that the barrier is ahead.
pub(super) fn arrange(library: &Path) -> Result<(), LoadError> {
    // Relaxed: the flag publishes nothing, and callers hold the lock under which HIP is loaded.
    static IS_ARRANGED: AtomicBool = AtomicBool::new(false);
    if !IS_ARRANGED.load(Relaxed) {
        // SAFETY: the constructors have run already, and these are the functions' signatures.
        let hip = unsafe {
            Gated::load(library, Lookup::Resident, |symbols| {
                let (get_device, set_device) = (symbols.get("hipGetDevice")?, symbols.get("hipSetDevice")?);
                Ok(Functions { get_device, set_device })
            })
        }?;
        on_exiting_thread(move || renew_thread(&hip));
        IS_ARRANGED.store(true, Relaxed);
    }
    Ok(())
}

/// The thread keeps its current device, on which the program's exit handlers may rely.
fn renew_thread(hip: &Gated<Functions>) {
    // Any call would initialise a runtime that is not initialised yet, or wait for the thread that does.
    let is_started = HAD_GPUS[Vendor::Hip as usize].get() == Some(&true);
    let mut device = 0;
    if is_started {
        // SAFETY: the device is an `int`. This call takes no lock, so it does not look into the record.
        let _ = hip.call("hipGetDevice", |hip| unsafe { (hip.get_device)(&raw mut device) });
    }
    // SAFETY: this runs in `exit`, which is past the thread-locals' destructors and never returns.
    unsafe { hip.reset_thread_locals() };
    if is_started {
        // SAFETY: the runtime checks the number.
        let _ = hip.call("hipSetDevice", |hip| unsafe { (hip.set_device)(device) });
    }
}
