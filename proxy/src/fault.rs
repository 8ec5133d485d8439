//! Failures on demand. Without the feature `testing`, all of this compiles to nothing.
//!
//! | Variable | Effect |
//! |---|---|
//! | `CONVOKE_TEST_FAIL_AT=N` | The Nth [`point`] that the process reaches fails, counting from 1, and prints `convoke: injected fault N at NAME` to stderr. A sweep raises N until that line stays away. |
//! | `CONVOKE_TEST_NO_BARRIER=1` | Nothing of ours runs at exit, so that a test can show what the barrier prevents. |
//! | `CONVOKE_TEST_CORES=N` | The process acts as if it could use N cores. |

use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

const TESTING: bool = cfg!(feature = "testing");

/// Stands before the fallible operation `name`, and fails with `ENOMEM` when its turn has come.
#[inline]
pub fn point(name: &str) -> io::Result<()> {
    if TESTING { count(name) } else { Ok(()) }
}

fn count(name: &str) -> io::Result<()> {
    static FAIL_AT: LazyLock<Option<u64>> =
        LazyLock::new(|| std::env::var("CONVOKE_TEST_FAIL_AT").ok()?.parse().ok());
    // Relaxed: only the count matters.
    static REACHED: AtomicU64 = AtomicU64::new(0);

    let turn = REACHED.fetch_add(1, Relaxed) + 1;
    if Some(turn) != *FAIL_AT {
        return Ok(());
    }
    let _ = io::stderr().write_all(format!("convoke: injected fault {turn} at {name}\n").as_bytes());
    Err(io::Error::from_raw_os_error(libc::ENOMEM))
}

/// How many cores the process may use.
pub fn cores() -> usize {
    let pretended =
        std::env::var("CONVOKE_TEST_CORES").ok().filter(|_| TESTING).and_then(|cores| cores.parse().ok());
    pretended.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from))
}

pub(crate) fn barrier_is_out() -> bool {
    TESTING && std::env::var_os("CONVOKE_TEST_NO_BARRIER").is_some_and(|value| value == "1")
}
