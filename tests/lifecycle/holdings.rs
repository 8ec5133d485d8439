//! What this process holds on convoke's behalf, as the operating system and the stand-in count it.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_long};
use std::fs;
use std::time::{Duration, Instant};

use crate::c_abi::{SUCCESS, ncclMemAlloc, ncclMemFree};
use crate::support::wait_until;

/// Counts by kind, and of proxies by name. Those that are zero are left out.
#[derive(Debug, PartialEq)]
pub struct Holdings(BTreeMap<String, usize>);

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
            ("descriptors", fs::read_dir("/proc/self/fd").unwrap().count()),
            ("segments", maps.lines().filter(is_segment).count()),
        ];
        let kinds = [c"allocations", c"pinned", c"imports", c"streams", c"events", c"graphs"];
        let on_gpus = kinds.map(|kind| (kind.to_str().unwrap(), live(kind)));
        let held = system.into_iter().chain(on_gpus).filter(|&(_, count)| count > 0);
        let mut counts: BTreeMap<_, _> = held.map(|(kind, count)| (kind.to_owned(), count)).collect();
        stats.filter_map(|stat| live_proxy(&stat)).for_each(|name| *counts.entry(name).or_default() += 1);
        Self(counts)
    }

    /// What the ranks so far keep for good. A setup proxy ends only after it has handed over its rank.
    pub fn after_start_up() -> Self {
        wait_until("start-up has ended", || !Self::now().0.contains_key("convoke-setup"));
        free_dropped();
        Self::now()
    }

    /// Fails unless the process comes to hold just this again. Much is released in the background, and
    /// the rest by the next free.
    #[track_caller]
    pub fn expect_again(&self) {
        let deadline = Instant::now() + Duration::from_secs(60);
        wait_until("all is released", || {
            free_dropped();
            let now = Self::now();
            assert!(now == *self || Instant::now() < deadline, "{now:?} is not {self:?}");
            now == *self
        });
    }
}

/// The thread's name, if it is a proxy. One is listed for a moment after it has been joined, with the kernel's flag
/// `PF_EXITING`.
fn live_proxy(stat: &str) -> Option<String> {
    let (name, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
    let flags: u32 = fields.split_whitespace().nth(6)?.parse().ok()?;
    (name.starts_with("convoke") && flags & 4 == 0).then(|| name.to_owned())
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
