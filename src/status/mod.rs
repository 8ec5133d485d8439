//! The words through which a rank's executor and the service proxy talk.
//!
//! They live in ordinary pages, which a GPU rank pins so that its kernels reach them; `kernels/layout.h`
//! has the same layout. The service proxy therefore never touches memory that a driver owns. Neither
//! side needs a read-modify-write, which PCIe may lack.

mod layout;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use convoke_transports::Segment;

use self::layout::{Head, Line, Record};
use crate::call::Descriptor;
use crate::error::{Error, Result};

/// What the abort word tells a blocked executor. One that is not blocked goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Abort {
    /// Stop waiting for data, but stay until no peer can write to the call's buffers.
    Stop = 1,
    /// Leave at once: a peer's process is gone and will never let go.
    Abandon = 2,
}

/// A message whose descriptor was not the receiver's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fault {
    pub peer: usize,
    pub mine: Descriptor,
    pub theirs: Descriptor,
}

/// One reading of this rank's waits for one peer. Only waits that have grown long show here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Wait {
    /// Grows each time a waiter has looked again and found nothing.
    pub beat: u64,
    /// The beat at which the latest wait ended. A wait is on while this differs from `beat`.
    pub ended: u64,
    /// The call that waits or waited.
    pub call: Descriptor,
}

/// A head, then one record per rank.
pub(crate) struct Status {
    pages: Arc<Segment>,
    ranks: usize,
}

impl Status {
    /// See [`take_longest_wait`](Self::take_longest_wait).
    pub const PEER_BITS: u64 = layout::PEER_BITS;
    /// The offset of the word that a GPU rank reads its count of finished blocks through.
    pub const READING: usize = std::mem::offset_of!(Head, reading);

    pub fn new(ranks: usize) -> Result<Self> {
        let pages = Segment::private(size_of::<Head>() + ranks * size_of::<Record>())
            .map_err(|cause| Error::system("map a rank's status", cause))?;
        Ok(Self { pages: Arc::new(pages), ranks })
    }

    /// The memory, for a GPU rank to pin.
    pub fn pages(&self) -> &Arc<Segment> {
        &self.pages
    }

    /// Raises the abort word; it never falls.
    pub fn raise(&self, abort: Abort) {
        // Relaxed: the launch of a replay orders them before its reads.
        self.head().abort_copies.iter().for_each(|Line(copy)| copy.store(1, Relaxed));
        // Release: pairs with `aborted`, so that a waiter finds the error that was stored before.
        self.head().abort.fetch_max(abort as u64, Release);
    }

    pub fn aborted(&self) -> bool {
        self.head().abort.load(Acquire) != 0
    }

    /// The mismatch that a kernel met. Host executors report theirs directly.
    pub fn fault(&self) -> Option<Fault> {
        let head = self.head();
        // Acquire: pairs with the kernel's fence between the descriptors and this word.
        let peer = head.faulted.load(Acquire).checked_sub(1)? as usize;
        Some(Fault { peer, mine: load(&head.mine), theirs: load(&head.theirs) })
    }

    /// Says that `call` has looked for `peer` once more, in vain.
    pub fn beat(&self, peer: usize, call: Descriptor) {
        let record = &self.records()[peer];
        record.call.iter().zip(call).for_each(|(word, value)| word.store(value, Relaxed));
        // Release: pairs with `waits`, which reads the call after the beat.
        record.beat.store(record.beat.load(Relaxed) + 1, Release);
        self.head().waited.store(1, Relaxed);
    }

    /// Says that the wait for `peer` is over.
    pub fn end_wait(&self, peer: usize) {
        let record = &self.records()[peer];
        record.ended.store(record.beat.load(Relaxed), Relaxed);
    }

    /// The waits that are on now, by peer.
    pub fn waits(&self) -> impl Iterator<Item = (usize, Wait)> + '_ {
        let records = if self.head().waited.load(Relaxed) == 0 { &[] } else { self.records() };
        let read = |record: &Record| Wait {
            beat: record.beat.load(Acquire),
            ended: record.ended.load(Relaxed),
            call: load(&record.call),
        };
        records.iter().map(read).enumerate().filter(|(_, wait)| wait.beat != wait.ended)
    }

    /// Counts a collective's wait that has ended. One of the `peers` that ended it may have `come_last`.
    pub fn count_wait(&self, time: Duration, peers: &[usize], has_come_last: bool) {
        // Relaxed: only people read these, and one thread at a time writes them.
        let add = |word: &AtomicU64, amount: u64| word.store(word.load(Relaxed) + amount, Relaxed);
        add(&self.head().waited_ns, time.as_nanos() as u64);
        for &peer in peers {
            add(&self.records()[peer].delay_ns, time.as_nanos() as u64);
            add(&self.records()[peer].came_last, has_come_last.into());
            self.head().awaited.fetch_max(time.as_nanos() as u64 & !Self::PEER_BITS | peer as u64, Relaxed);
        }
    }

    /// The nanoseconds that collectives have waited so far.
    pub fn waited(&self) -> u64 {
        self.head().waited_ns.load(Relaxed)
    }

    /// The longest wait since the last look: its nanoseconds, with the peer that ended it in their `PEER_BITS`.
    pub fn take_longest_wait(&self) -> u64 {
        self.head().awaited.swap(0, Relaxed)
    }

    /// For each peer that has been waited for: how long, and in how many calls it came last.
    pub fn delays(&self) -> impl Iterator<Item = (usize, Duration, u64)> + '_ {
        let read = |(peer, it): (usize, &Record)| {
            (peer, Duration::from_nanos(it.delay_ns.load(Relaxed)), it.came_last.load(Relaxed))
        };
        self.records().iter().enumerate().map(read).filter(|(_, time, _)| !time.is_zero())
    }

    fn head(&self) -> &Head {
        // SAFETY: the pages start with a `Head`; they were zeroed, and change only through atomics.
        unsafe { &*self.pages.as_ptr().cast() }
    }

    fn records(&self) -> &[Record] {
        // SAFETY: as for the head; `new` made room for `ranks` records behind it.
        unsafe { std::slice::from_raw_parts(self.pages.as_ptr().add(size_of::<Head>()).cast(), self.ranks) }
    }
}

fn load(words: &[AtomicU64; 2]) -> Descriptor {
    words.each_ref().map(|word| word.load(Relaxed))
}
