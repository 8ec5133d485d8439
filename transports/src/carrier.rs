//! The network side of a rank's FIFOs, as work for the progress proxy.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::progress::{Pace, Progress};

/// Moves messages between the far side of a FIFO and a network, without ever blocking.
pub trait Carrier: Send {
    /// Moves what can be moved now. Returns whether anything did.
    fn carry(&mut self) -> io::Result<bool>;

    /// Whether all that the rank has posted is out of this process.
    fn is_flushed(&self) -> bool;
}

/// The carriers of one rank.
pub struct Network {
    carriers: Mutex<Vec<(usize, Box<dyn Carrier>)>>,
    on_loss: Box<dyn Fn(usize, io::Error) + Send + Sync>,
}

impl Network {
    /// A network that tells `on_loss` of each peer whose carrier has failed, and then drops that carrier.
    pub fn new(on_loss: impl Fn(usize, io::Error) + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { carriers: Mutex::default(), on_loss: Box::new(on_loss) })
    }

    /// Adds a carrier to or from `peer`.
    pub fn add(&self, peer: usize, carrier: Box<dyn Carrier>) {
        self.carriers.lock().push((peer, carrier));
    }
}

impl Progress for Network {
    fn advance(&self) -> Pace {
        let mut moved = false;
        self.carriers.lock().retain_mut(|(peer, carrier)| {
            carrier.carry().map(|went| moved |= went).map_err(|cause| (self.on_loss)(*peer, cause)).is_ok()
        });
        // A replayed graph posts without telling anyone, so a network is never idle.
        if moved { Pace::Moved } else { Pace::Waiting }
    }

    fn is_flushed(&self) -> bool {
        self.carriers.lock().iter().all(|(_, carrier)| carrier.is_flushed())
    }
}
