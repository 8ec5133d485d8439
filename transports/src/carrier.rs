//! The network side of a rank's FIFOs, as work for the progress proxy.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::Label;
use crate::progress::{Pace, Progress};

/// Moves messages between the far side of a FIFO and a network, without ever blocking.
pub trait Carrier: Send {
    /// Moves what can be moved now. Returns whether anything did.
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

/// The carriers of one rank.
pub struct Network {
    carriers: Mutex<Vec<(usize, Box<dyn Carrier>)>>,
    /// Room for what each carrier awaits.
    sockets: Mutex<Vec<libc::pollfd>>,
    on_loss: Box<dyn Fn(usize, io::Error) + Send + Sync>,
}

impl Network {
    /// A network that tells `on_loss` of each peer whose carrier has failed, and then drops that carrier.
    pub fn new(on_loss: impl Fn(usize, io::Error) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { carriers: Mutex::default(), sockets: Mutex::default(), on_loss: Box::new(on_loss) })
    }

    /// Adds a carrier to or from `peer`.
    pub fn add(&self, peer: usize, carrier: Box<dyn Carrier>) {
        self.carriers.lock().push((peer, carrier));
    }

    /// What each carrier has [yet to send](Carrier::unsent), with its peer.
    pub fn unsent(&self) -> Vec<(usize, Label)> {
        self.carriers.lock().iter().filter_map(|(peer, carrier)| Some((*peer, carrier.unsent()?))).collect()
    }
}

impl Progress for Network {
    fn advance(&self) -> Pace {
        let (mut carriers, mut sockets) = (self.carriers.lock(), self.sockets.lock());
        // Most connections are silent at any moment: one system call spares a read on each.
        sockets.clear();
        sockets.extend(carriers.iter().filter_map(|(_, carrier)| carrier.awaits()).map(|fd| libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        }));
        // SAFETY: the pointer and the length are those of `sockets`.
        let failed = unsafe { libc::poll(sockets.as_mut_ptr(), sockets.len() as libc::nfds_t, 0) } < 0;
        let (mut silences, mut moved) = (sockets.iter().map(|socket| socket.revents == 0 && !failed), false);
        carriers.retain_mut(|(peer, carrier)| {
            if carrier.awaits().is_some() && silences.next() == Some(true) {
                return true;
            }
            carrier.carry().map(|went| moved |= went).map_err(|cause| (self.on_loss)(*peer, cause)).is_ok()
        });
        // A replayed graph posts without telling anyone, so a network is never idle.
        if moved { Pace::Moved } else { Pace::Waiting }
    }

    fn is_flushed(&self) -> bool {
        self.unsent().is_empty()
    }
}
