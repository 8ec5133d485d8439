//! FIFOs across InfiniBand, RoCE, EFA and Slingshot, through libfabric, which is loaded at run time.
//!
//! A rank picks one of the host's [`offers`], opens an [`Endpoint`] and trades its name with its peers. The
//! [`Fabric`] then gives it *channels*: ordinary FIFO pairs in registered host memory, whose far side is
//! carried to the peer. It uses tagged messages between reliable-datagram endpoints, which every provider of
//! interest has, and relies on no order among messages or completions.
//!
//! Providers move only while they are polled, and one rank's send may need the other's polling. So the
//! progress proxy polls every fabric, except while a host rank does that on its own thread.

mod channel;
mod endpoint;
mod errand;
mod header;
mod library;
mod offer;
mod switchboard;
#[rustfmt::skip]
mod sys;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use convoke_proxy::Drain;
use parking_lot::Mutex;

use self::channel::Channel;
pub use self::endpoint::Endpoint;
pub use self::offer::{Offer, has_hardware, offers};
use self::switchboard::Switchboard;
use crate::progress::{Driven, Pace, Progress};
use crate::{Geometry, Label, Port};

/// Who a rank is, and what all ranks agree on.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// This rank.
    pub rank: usize,
    /// A number that no other communicator has.
    pub key: u64,
    /// How many channels two ranks may have: at most 256.
    pub channels: usize,
    /// The first so many channels are the collectives', and the others those of sends and receives.
    pub lanes: usize,
    /// The ports of those two kinds.
    pub geometries: [Geometry; 2],
}

impl Plan {
    fn geometry(&self, channel: usize) -> Geometry {
        self.geometries[usize::from(channel >= self.lanes)]
    }
}

/// What a fabric asks and tells its rank. It is called under the fabric's lock.
pub trait Observer: Send + Sync {
    /// Whether `peer` has said goodbye.
    fn has_left(&self, peer: usize) -> bool;

    /// A channel with `peer` has failed.
    fn lost(&self, peer: usize, cause: io::Error);

    /// The endpoint has failed, and nothing will move again.
    fn failed(&self, cause: io::Error);
}

/// A rank's channels. When it is dropped, they are flushed briefly and the endpoint is closed.
pub struct Fabric {
    shared: Arc<Shared>,
    driven: Driven,
}

struct Shared {
    /// `None` once the endpoint has failed or is closed.
    switchboard: Mutex<Option<Switchboard>>,
    observer: Arc<dyn Observer>,
    /// Whether a caller has polled since the proxy last looked. Relaxed: it guards no data.
    is_attended: AtomicBool,
}

impl Fabric {
    /// `names` has, by rank, the [`Endpoint::name`] of each peer that may get a channel.
    pub fn new(
        endpoint: Endpoint,
        plan: Plan,
        names: &[Option<&[u8]>],
        observer: Arc<dyn Observer>,
    ) -> io::Result<Self> {
        let switchboard = Mutex::new(Some(Switchboard::new(endpoint, plan, names, observer.clone())?));
        let shared = Arc::new(Shared { switchboard, observer, is_attended: false.into() });
        convoke_proxy::on_drain(Arc::downgrade(&shared) as Weak<dyn Drain>);
        Ok(Self { driven: Driven::new(shared.clone())?, shared })
    }

    /// The rank's own port of a channel, and the one that it writes. Waits for nothing: the peer's fabric
    /// makes the other end when it hears of this one.
    pub fn open(&self, peer: usize, channel: usize) -> io::Result<[Port; 2]> {
        self.with_channel(peer, channel, |channel| channel.ports.clone())
    }

    /// Whether the channel has carried something each way.
    pub fn is_proven(&self, peer: usize, channel: usize) -> bool {
        self.with_channel(peer, channel, Channel::is_proven).unwrap_or(false)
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

    /// For each channel, the first message that has not reached its peer and still may, with that peer.
    pub fn unsent(&self) -> Vec<(usize, Label)> {
        self.shared.switchboard.lock().iter().flat_map(Switchboard::unsent).collect()
    }

    fn with_channel<R>(&self, peer: usize, number: usize, read: impl FnOnce(&Channel) -> R) -> io::Result<R> {
        let mut switchboard = self.shared.switchboard.lock();
        switchboard
            .as_mut()
            .ok_or_else(|| io::Error::other("the endpoint is closed"))?
            .channel(peer, number)
            .map(read)
    }
}

impl Drop for Fabric {
    /// Closes the endpoint now if it can, since a process often exits next, and the gate would then refuse.
    fn drop(&mut self) {
        self.shared.switchboard.lock().take_if(|switchboard| switchboard.is_flushed());
    }
}

impl Shared {
    fn carry(&self) -> bool {
        // Whoever has the lock is carrying, or will not be long.
        let Some(mut switchboard) = self.switchboard.try_lock() else { return false };
        switchboard.as_mut().map_or(Ok(false), Switchboard::carry).unwrap_or_else(|cause| {
            // An exit is a departure, not a failure.
            if !library::is_refusal(&cause) {
                self.observer.failed(cause);
            }
            *switchboard = None;
            false
        })
    }
}

impl Progress for Shared {
    fn advance(&self) -> Pace {
        // A peer may write at any time, so a fabric is never idle.
        if !self.is_attended.swap(false, Relaxed) && self.carry() { Pace::Moved } else { Pace::Waiting }
    }

    fn is_flushed(&self) -> bool {
        self.switchboard
            .try_lock()
            .is_some_and(|switchboard| switchboard.as_ref().is_none_or(Switchboard::is_flushed))
    }
}

impl Drain for Shared {
    fn drain(&self) {}

    /// A kernel may have ended before its last messages have left, and nothing leaves once the gate is closed.
    fn is_ready(&self) -> bool {
        self.is_flushed()
    }
}
