//! Where a node leaves things for its rank's threads, and where those wait for them.

use std::any::Any;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use convoke_proxy::Fd;

use super::message::{Fate, Topic};
use crate::error::Error;

/// What one rank can hand to another of its host.
#[derive(Default)]
pub(crate) struct Parcel {
    pub bytes: Vec<u8>,
    pub fd: Option<OwnedFd>,
    /// Arrives only within one process.
    pub object: Option<Arc<dyn Any + Send + Sync>>,
}

#[derive(Default)]
pub(super) struct Mailbox {
    /// By sender.
    pub parcels: HashMap<(usize, Topic), VecDeque<Parcel>>,
    /// By caller and channel.
    pub dials: HashMap<(usize, u32), VecDeque<Fd>>,
    /// The callers and channels that were looked for in vain, and have not come since.
    pub expected: BTreeSet<(usize, u32)>,
    /// The neighbours whose links are not up yet.
    pub unlinked: BTreeSet<usize>,
    /// The ranks that have left and from which nothing more will come, with the error for waiting on.
    pub gone: HashMap<usize, Error>,
    /// What became of each rank that is gone. A failure names only the first.
    pub fates: HashMap<usize, Fate>,
    /// The ranks that threads are waiting for here.
    pub awaited: Vec<usize>,
}

impl Mailbox {
    pub fn take_dial(&mut self, peer: usize, channel: u32) -> Option<Fd> {
        let fd = self.dials.get_mut(&(peer, channel)).and_then(VecDeque::pop_front);
        if fd.is_none() {
            self.expected.insert((peer, channel));
        }
        fd
    }

    pub fn put_dial(&mut self, peer: usize, channel: u32, fd: Fd) {
        self.expected.remove(&(peer, channel));
        self.dials.entry((peer, channel)).or_default().push_back(fd);
    }

    /// Whether the rank is connecting to its peers.
    pub fn is_starting(&self) -> bool {
        !(self.unlinked.is_empty() && self.expected.is_empty() && self.awaited.is_empty())
    }
}
