//! The network side of a rank's FIFOs, as work for the progress proxy and the copy proxies.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, RwLock};

use crate::Label;
use crate::copiers::{self, Copiers};
use crate::progress::{Pace, Progress};

/// From this size, a message takes longer to copy than another thread takes to wake.
const LARGE_BYTES: u64 = 48 << 10;

/// `poll` skips this descriptor.
const NO_SOCKET: RawFd = -1;

/// Moves messages between the far side of a FIFO and a network, without ever blocking.
pub trait Carrier: Send {
    /// The length of the message that can be worked on now, if there is one.
    fn next_bytes(&mut self) -> io::Result<Option<u64>>;

    /// Moves what it can of that message. Returns whether that was anything.
    fn carry(&mut self) -> io::Result<bool>;

    /// The label of the first message that the rank has posted, and that is still in this process.
    fn unsent(&self) -> Option<Label> {
        None
    }

    /// A socket of its own, if nothing can move until that is readable.
    fn awaits(&self) -> Option<RawFd> {
        None
    }
}

/// The carriers of one rank. Several threads may work on them, each on another one.
pub struct Carriers {
    entries: RwLock<Vec<Entry>>,
    /// For the progress proxy.
    sockets: Mutex<Sockets>,
    copiers: Arc<Copiers>,
    /// The most threads that may work at once, with the progress proxy.
    threads: usize,
    on_loss: Box<dyn Fn(usize, io::Error) + Send + Sync>,
}

struct Entry {
    peer: usize,
    /// `None` once it has failed.
    carrier: Mutex<Option<Box<dyn Carrier>>>,
    /// What it [awaits](Carrier::awaits). Relaxed: a stale value costs a needless read, or a turn.
    awaited: AtomicI32,
}

/// One thread's room for what each carrier awaits.
pub(crate) type Sockets = Vec<libc::pollfd>;

/// The most that a turn has moved.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Moved {
    Nothing,
    Little,
    Much,
}

impl Carriers {
    /// Up to `threads` will work on them. `on_loss` hears of each peer whose carrier has failed.
    pub fn new(threads: usize, on_loss: impl Fn(usize, io::Error) + Send + Sync + 'static) -> Arc<Self> {
        let (entries, sockets, on_loss) = (RwLock::default(), Mutex::default(), Box::new(on_loss));
        let carriers = Arc::new(Self { entries, sockets, copiers: copiers::of_process(), threads, on_loss });
        carriers.copiers.serve(&carriers);
        carriers
    }

    /// Adds a carrier to or from `peer`.
    pub fn add(&self, peer: usize, carrier: Box<dyn Carrier>) {
        self.entries.write().push(Entry {
            peer,
            carrier: Mutex::new(Some(carrier)),
            awaited: NO_SOCKET.into(),
        });
    }

    /// What each carrier has [yet to send](Carrier::unsent), with its peer.
    pub fn unsent(&self) -> Vec<(usize, Label)> {
        let unsent = |entry: &Entry| Some((entry.peer, entry.carrier.lock().as_ref()?.unsent()?));
        self.entries.read().iter().filter_map(unsent).collect()
    }

    /// Gives a turn to each carrier that no other thread is working on.
    pub(crate) fn take_turn(&self, sockets: &mut Sockets) -> Moved {
        let entries = self.entries.read();
        // Most connections are silent at any moment: one system call spares a read on each.
        let awaited = |entry: &Entry| libc::pollfd {
            fd: entry.awaited.load(Relaxed),
            events: libc::POLLIN,
            revents: 0,
        };
        sockets.clear();
        sockets.extend(entries.iter().map(awaited));
        // SAFETY: the pointer and the length are those of `sockets`.
        let failed = unsafe { libc::poll(sockets.as_mut_ptr(), sockets.len() as libc::nfds_t, 0) } < 0;

        let mut moved = Moved::Nothing;
        for (entry, socket) in entries.iter().zip(&*sockets) {
            if socket.fd != NO_SOCKET && socket.revents == 0 && !failed {
                continue;
            }
            let Some(mut slot) = entry.carrier.try_lock() else { continue };
            match slot.as_deref_mut().map(|carrier| self.carry(carrier)) {
                Some(Ok(went)) => moved = moved.max(went),
                Some(Err(cause)) => {
                    (self.on_loss)(entry.peer, cause);
                    *slot = None;
                }
                None => {}
            }
            entry.awaited.store(slot.as_ref().and_then(|it| it.awaits()).unwrap_or(NO_SOCKET), Relaxed);
        }
        moved
    }

    fn carry(&self, carrier: &mut dyn Carrier) -> io::Result<Moved> {
        let (has_moved, much) = match carrier.next_bytes()? {
            None => return Ok(Moved::Nothing),
            Some(..LARGE_BYTES) => (carrier.carry()?, Moved::Little),
            Some(_) => (self.copiers.copy(self.threads, || carrier.carry())?, Moved::Much),
        };
        Ok(if has_moved { much } else { Moved::Nothing })
    }
}

impl Progress for Carriers {
    fn advance(&self) -> Pace {
        match self.take_turn(&mut self.sockets.lock()) {
            // A kernel posts without telling anyone, so carriers are never idle.
            Moved::Nothing if !self.copiers.are_at_work() => return Pace::Waiting,
            // The copy proxies count on this one to be awake.
            Moved::Nothing => std::thread::yield_now(),
            Moved::Little | Moved::Much => {}
        }
        Pace::Moved
    }

    fn is_flushed(&self) -> bool {
        self.unsent().is_empty()
    }
}
