//! Networks that move only while they are polled: libfabric, and NCCL's plugins.
//!
//! Such a network gives a rank *channels*: ordinary FIFO pairs in registered memory, whose far side is carried to
//! the peer. One rank's send may need the other's polling. So the progress proxy polls every network, except while a
//! host rank does that on its own thread.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use convoke_proxy::{Drain, Refused};
use parking_lot::Mutex;

use crate::progress::{Driven, Pace, Progress};
use crate::{Geometry, Label};

/// Who a rank is, and what all ranks agree on.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// This rank.
    pub rank: usize,
    /// A number that no other communicator has.
    pub key: u64,
    /// How many channels two ranks may have: fewer than 256.
    pub channels: usize,
    /// The first so many channels are the collectives', and the others those of sends and receives.
    pub lanes: usize,
    /// The ports of those two kinds.
    pub geometries: [Geometry; 2],
}

impl Plan {
    pub(crate) fn geometry(&self, channel: usize) -> Geometry {
        self.geometries[usize::from(channel >= self.lanes)]
    }
}

/// What a network asks and tells its rank. It is called under the network's lock.
pub trait Observer: Send + Sync {
    /// Whether `peer` has said goodbye.
    fn has_left(&self, peer: usize) -> bool;

    /// A channel with `peer` has failed.
    fn lost(&self, peer: usize, cause: io::Error);

    /// The whole network has failed, and nothing will move again.
    fn failed(&self, cause: io::Error);
}

/// All of a rank's channels on one network. Dropping it closes them.
pub trait ChannelTable: Send + 'static {
    /// Moves what can be moved now. Returns whether anything did.
    fn carry(&mut self) -> io::Result<bool>;

    /// For each channel, the first message that has not reached its peer and still may, with that peer.
    fn unsent(&self) -> impl Iterator<Item = (usize, Label)>;

    /// Says that the rank has gone.
    fn leave(&mut self) {}

    /// Whether, after [`leave`](Self::leave), a little more polling would let the channels close more gently.
    fn is_winding_down(&self) -> bool {
        false
    }
}

/// A rank's channels, kept polled. When it is dropped, they are flushed briefly and closed.
pub struct Polled<T: ChannelTable> {
    shared: Arc<Shared<T>>,
    driven: Driven,
}

struct Shared<T: ChannelTable> {
    /// `None` once it has failed or is closed.
    table: Mutex<Option<T>>,
    observer: Arc<dyn Observer>,
    /// Whether a caller has polled since the proxy last looked. Relaxed: it guards no data.
    is_attended: AtomicBool,
}

impl<T: ChannelTable> Polled<T> {
    pub(crate) fn start(table: T, observer: Arc<dyn Observer>) -> io::Result<Self> {
        let shared = Arc::new(Shared { table: Mutex::new(Some(table)), observer, is_attended: false.into() });
        convoke_proxy::on_drain(Arc::downgrade(&shared) as Weak<dyn Drain>);
        Ok(Self { driven: Driven::new(shared.clone())?, shared })
    }

    /// Moves what can be moved now, on this thread. Returns whether anything did.
    pub fn carry(&self) -> bool {
        self.shared.is_attended.store(true, Relaxed);
        self.shared.carry()
    }

    /// Tells the progress proxy that there will soon be something to carry.
    pub fn wake(&self) {
        self.driven.wake();
    }

    /// As [`ChannelTable::unsent`].
    pub fn unsent(&self) -> Vec<(usize, Label)> {
        self.shared.table.lock().iter().flat_map(T::unsent).collect()
    }

    pub(crate) fn with<R>(&self, change: impl FnOnce(&mut T) -> io::Result<R>) -> io::Result<R> {
        change(self.shared.table.lock().as_mut().ok_or_else(|| io::Error::other("the network is closed"))?)
    }
}

impl<T: ChannelTable> Drop for Polled<T> {
    /// Closes the channels now if it can, since a process often exits next, and the gate would then refuse.
    fn drop(&mut self) {
        self.shared.table.lock().take_if(|table| {
            table.leave();
            may_close(table)
        });
    }
}

impl<T: ChannelTable> Shared<T> {
    fn carry(&self) -> bool {
        // Whoever has the lock is carrying, or will not be long.
        let Some(mut table) = self.table.try_lock() else { return false };
        table.as_mut().map_or(Ok(false), T::carry).unwrap_or_else(|cause| {
            // An exit is a departure, not a failure.
            if !is_refusal(&cause) {
                self.observer.failed(cause);
            }
            table.take().into_iter().for_each(close_apart);
            false
        })
    }

    fn is(&self, test: impl FnOnce(&T) -> bool) -> bool {
        self.table.try_lock().is_some_and(|table| table.as_ref().is_none_or(test))
    }
}

impl<T: ChannelTable> Drop for Shared<T> {
    fn drop(&mut self) {
        self.table.get_mut().take().into_iter().for_each(close_apart);
    }
}

impl<T: ChannelTable> Progress for Shared<T> {
    fn advance(&self) -> Pace {
        // A peer may write at any time, so the network is never idle.
        if !self.is_attended.swap(false, Relaxed) && self.carry() { Pace::Moved } else { Pace::Waiting }
    }

    fn is_flushed(&self) -> bool {
        self.is(may_close)
    }
}

impl<T: ChannelTable> Drain for Shared<T> {
    fn drain(&self) {}

    /// A kernel may have ended before its last messages have left, and nothing leaves once the gate is closed.
    fn is_ready(&self) -> bool {
        self.is(|table| table.unsent().next().is_none())
    }
}

/// Closes `table` on a proxy of its own, or here if none can start. A network may free GPU memory as it closes. That
/// waits for the kernels of other communicators, which may be waiting for the progress proxy.
fn close_apart(table: impl ChannelTable) {
    let _ = convoke_proxy::spawn("convoke-close", || {}, move |_| drop(table));
}

fn may_close(table: &impl ChannelTable) -> bool {
    table.unsent().next().is_none() && !table.is_winding_down()
}

/// Whether `error` only says that the gate is closed.
pub(crate) fn is_refusal(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<Refused>())
}
