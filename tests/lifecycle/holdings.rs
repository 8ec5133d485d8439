//! What this process holds on convoke's behalf, as the operating system and the stand-in count it.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_long};
use std::fs;
use std::time::{Duration, Instant};

use crate::c_abi::{SUCCESS, ncclMemAlloc, ncclMemFree};

/// Counts by kind. Those that are zero are left out.
#[derive(Debug, PartialEq)]
pub struct Holdings(BTreeMap<&'static str, usize>);

impl Holdings {
    pub fn now() -> Self {
        let tasks = fs::read_dir("/proc/self/task").unwrap();
        let stats = tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("stat")).ok());
        let maps = fs::read_to_string("/proc/self/smaps").unwrap();
        // Private segments have no name, but nothing else here is wiped on a fork.
        let is_segment = |line: &&str| {
            line.contains("memfd:convoke") || line.starts_with("VmFlags") && line.contains(" wf")
        };
        let system = [
            ("proxies", stats.filter(|stat| is_live_proxy(stat)).count()),
            ("descriptors", fs::read_dir("/proc/self/fd").unwrap().count()),
            ("segments", maps.lines().filter(is_segment).count()),
        ];
        let kinds = [c"allocations", c"pinned", c"imports", c"streams", c"events", c"graphs"];
        let on_gpus = kinds.map(|kind| (kind.to_str().unwrap(), live(kind)));
        Self(system.into_iter().chain(on_gpus).filter(|&(_, count)| count > 0).collect())
    }

    /// Fails unless the process comes to hold just this again. Much is released in the background, and
    /// the rest by the next free.
    #[track_caller]
    pub fn expect_again(&self) {
        let deadline = Instant::now() + Duration::from_secs(60);
        crate::support::wait_until("all is released", || {
            free_dropped();
            Self::now() == *self || Instant::now() > deadline
        });
        assert_eq!(Self::now(), *self);
    }
}

/// A thread is listed for a moment after it has been joined, with the kernel's flag `PF_EXITING`.
fn is_live_proxy(stat: &str) -> bool {
    let flags =
        stat.rsplit_once(')').and_then(|(_, fields)| fields.split_whitespace().nth(6)?.parse::<u32>().ok());
    stat.contains("(convoke") && flags.is_some_and(|flags| flags & 4 == 0)
}

/// Frees something, which takes all dropped GPU memory along unless a kernel is in the way.
pub fn free_dropped() {
    let mut address = 0;
    assert_eq!([ncclMemAlloc(&mut address, 1), ncclMemFree(address)], [SUCCESS; 2]);
}

/// One of the stand-in's counts: zero if it is not loaded.
pub fn live(kind: &CStr) -> usize {
    // SAFETY: the library is only looked up, and the function has this type in tests/stand_in.
    unsafe {
        let library = libc::dlopen(c"libamdhip64.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() {
            return 0;
        }
        let count: Option<unsafe extern "C" fn(*const c_char) -> c_long> =
            std::mem::transmute(libc::dlsym(library, c"stand_in_live".as_ptr()));
        count.map_or(0, |count| count(kind.as_ptr()) as usize)
    }
}
