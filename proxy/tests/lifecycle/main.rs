//! Exit, fork and shutdown, each in a process of its own.
//!
//! Scenarios have to run on the main thread, and one ends it with `pthread_exit`, so this has its own
//! `main` and no harness. A test calls [`in_child`], which starts this program again to run the same
//! test; there `in_child` runs the scenario.
#![no_main]
#![allow(clippy::disallowed_methods, reason = "these play the program's own threads")]

/// Lists a module's tests. One that is left out is dead code, which the compiler reports.
macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub const TESTS: &[(&str, fn())] = &[$((stringify!($test), $test)),*];
    };
}

mod exit;
mod fork;
mod running;
mod runtime;

use std::cell::RefCell;
use std::ffi::{CString, c_int};
use std::path::PathBuf;
use std::process::{self, Command};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::{Duration, Instant};
use std::{env, fs, panic};

use convoke_proxy::{Drain, Proxy, on_drain, spawn};

/// Names the test whose scenario this process is to run.
const SCENARIO: &str = "LIFECYCLE_SCENARIO";
/// The status of a scenario that returns. Not zero, so that a lost status shows.
const STATUS: c_int = 42;

static CURRENT: Mutex<&str> = Mutex::new("");
static LIBRARY: OnceLock<PathBuf> = OnceLock::new();

#[unsafe(no_mangle)]
extern "C-unwind" fn main() -> c_int {
    let mut tests = exit::TESTS.iter().chain(fork::TESTS).chain(running::TESTS);
    if let Ok(scenario) = env::var(SCENARIO) {
        tests.find(|(name, _)| *name == scenario).unwrap().1();
        unreachable!("{scenario} did not call `in_child`");
    }
    let filter = env::args().nth(1).filter(|argument| !argument.starts_with('-')).unwrap_or_default();
    let library = LIBRARY.get_or_init(runtime::build);
    let mut failed = false;
    for &(name, test) in tests.filter(|(name, _)| name.contains(&filter)) {
        *CURRENT.lock().unwrap() = name;
        let passed = panic::catch_unwind(test).is_ok();
        println!("test {name} ... {}", if passed { "ok" } else { "FAILED" });
        failed |= !passed;
    }
    fs::remove_file(library).unwrap();
    failed.into()
}

/// Runs `scenario` in a new process with these variables, and then exits there with [`STATUS`].
fn in_child(variables: &[(&str, &str)], scenario: impl FnOnce()) -> Ending {
    if env::var_os(SCENARIO).is_some() {
        end_by_alarm_if_hung();
        scenario();
        process::exit(STATUS);
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.env(SCENARIO, *CURRENT.lock().unwrap()).env(runtime::VARIABLE, LIBRARY.get().unwrap());
    command.envs(variables.iter().copied());
    let (output, took) = timed(&mut command);
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ending {
        status: output.status,
        stdout: text(output.stdout),
        stderr: text(output.stderr),
        took,
        command: command.into(),
    }
}

fn timed(command: &mut Command) -> (process::Output, Duration) {
    let start = Instant::now();
    (command.output().unwrap(), start.elapsed())
}

fn end_by_alarm_if_hung() {
    // SAFETY: no preconditions.
    unsafe { libc::alarm(20) };
}

#[derive(Debug)]
#[must_use]
struct Ending {
    status: process::ExitStatus,
    stdout: String,
    stderr: String,
    took: Duration,
    command: RefCell<Command>,
}

impl Ending {
    /// The process ended with its own status, having printed these lines.
    #[track_caller]
    fn said(&self, lines: &[&str]) -> &Self {
        assert_eq!(self.status.code(), Some(STATUS), "{self:#?}");
        assert_eq!(self.stdout.lines().collect::<Vec<_>>(), lines, "{self:#?}");
        self
    }

    /// It did not wait for the barrier's deadline.
    #[track_caller]
    fn promptly(&self) {
        self.within(Duration::from_secs(1));
    }

    /// A crowded machine can only lengthen a run, so one that is too long is repeated.
    #[track_caller]
    fn within(&self, limit: Duration) {
        let mut again = (0..10).map(|_| timed(&mut self.command.borrow_mut()).1);
        assert!(self.took < limit || again.any(|took| took < limit), "{self:#?}");
    }
}

/// Prints a line into C's buffer, which only an orderly exit flushes.
fn say(line: &str) {
    // SAFETY: the string ends in NUL.
    unsafe { libc::puts(CString::new(line).unwrap().as_ptr()) };
}

/// A proxy that sleeps until it is stopped and woken, and then runs `last`.
fn sleeper(last: impl FnOnce() + Send + 'static) -> Proxy {
    let (wake, woken) = mpsc::channel();
    let wake = move || wake.send(()).unwrap_or_default();
    let proxy = spawn("sleeper", wake, move |stop| {
        woken.recv().unwrap();
        assert!(stop.requested());
        last();
    });
    proxy.unwrap()
}

/// Runs `f` when it is told to drain.
struct Listener<F>(F);

impl<F: Fn() + Send + Sync + 'static> Drain for Listener<F> {
    fn drain(&self) {
        self.0();
    }
}

/// Registers `f` as a listener that lives as long as the result.
#[must_use]
fn listen(f: impl Fn() + Send + Sync + 'static) -> Arc<dyn Drain> {
    let listener: Arc<dyn Drain> = Arc::new(Listener(f));
    on_drain(Arc::downgrade(&listener));
    listener
}
