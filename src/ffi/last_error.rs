//! The text of the process's latest error, where C can read it.
//!
//! The buffers are static and end in a NUL, so a pointer to one is a valid string for ever. They take turns,
//! so that one thread's error does not garble the text that another is reading. There is no lock for a forked
//! child to inherit.

use std::ffi::c_char;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicUsize};

use crate::error::{Error, ErrorKind};
use crate::logging;

const BUFFERS: usize = 32;
const BYTES: usize = 4096;

/// The bytes are relaxed: `LATEST` publishes them.
static TEXTS: [[AtomicU8; BYTES]; BUFFERS] = [const { [const { AtomicU8::new(0) }; BYTES] }; BUFFERS];
static LATEST: AtomicUsize = AtomicUsize::new(0);
/// Relaxed: it only deals out buffers.
static NEXT: AtomicUsize = AtomicUsize::new(1);

/// Makes `error` the latest, and logs it unless it already was.
pub(super) fn record(error: &Error) -> *const c_char {
    let text = error.to_string();
    let end = (0..BYTES).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
    let bytes = || text[..end].bytes().chain([0]);
    // A watchdog asks again and again.
    let latest = latest_buffer();
    if bytes().zip(latest).all(|(byte, kept)| byte == kept.load(Relaxed)) {
        return latest.as_ptr().cast();
    }

    let index = NEXT.fetch_add(1, Relaxed) % BUFFERS;
    bytes().zip(&TEXTS[index]).for_each(|(byte, kept)| kept.store(byte, Relaxed));
    // Release pairs with `latest_buffer`.
    LATEST.store(index, Release);
    logging::install();
    match error.kind() {
        // The program asked for this one.
        ErrorKind::Aborted => tracing::info!("{text}"),
        _ => tracing::warn!("{text}"),
    }
    TEXTS[index].as_ptr().cast()
}

/// Empty if there has been no error.
pub(super) fn latest() -> *const c_char {
    latest_buffer().as_ptr().cast()
}

fn latest_buffer() -> &'static [AtomicU8; BYTES] {
    // Acquire pairs with `record`.
    &TEXTS[LATEST.load(Acquire)]
}
