//! The carriers of a GPU rank's connections: they send from its slots, and receive into them.

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use convoke_proxy::Fd;

use super::{Piece, Receiver, Sender, Taken};
use crate::{Carrier, Fifo, Label};

/// Carries a FIFO's messages into a connection.
pub struct Outbound {
    /// The far side of the rank's FIFO.
    pub fifo: Fifo,
    /// Where its messages go.
    pub sender: Sender,
}

impl Carrier for Outbound {
    fn carry(&mut self) -> io::Result<bool> {
        let (Some(label), Some([len, _])) = (self.fifo.label(), self.fifo.extra()) else { return Ok(false) };
        // SAFETY: the piece is within a slot that is ours until `consume`.
        let taken =
            unsafe { self.sender.offer(label, &[slot(&self.fifo, self.fifo.incoming(false), len)?]) }?;
        if taken == Taken::All {
            self.fifo.consume();
        }
        Ok(taken != Taken::Nothing)
    }

    fn unsent(&self) -> Option<Label> {
        self.fifo.label()
    }
}

/// Carries a connection's messages into a FIFO.
pub struct Inbound {
    /// The far side of the rank's FIFO.
    pub fifo: Fifo,
    /// Where its messages come from.
    pub receiver: Receiver,
}

impl Carrier for Inbound {
    fn carry(&mut self) -> io::Result<bool> {
        // SAFETY: there are no pieces.
        let mut moved = unsafe { self.receiver.receive(&[]) }?;
        let Some((label, len)) = self.receiver.header().filter(|_| self.fifo.has_slot()) else {
            return Ok(moved);
        };
        // SAFETY: the piece is within a slot that is ours until `post`.
        moved |= unsafe { self.receiver.receive(&[slot(&self.fifo, self.fifo.outgoing(false), len)?]) }?;
        if self.receiver.is_complete() {
            self.fifo.post(label, Some([len, 0]));
            self.receiver.consume();
            moved = true;
        }
        Ok(moved)
    }

    fn awaits(&self) -> Option<RawFd> {
        self.receiver.socket.as_deref().filter(|_| self.receiver.header().is_none()).map(Fd::as_raw_fd)
    }
}

fn slot(fifo: &Fifo, start: *mut u8, len: u64) -> io::Result<Piece> {
    match len <= fifo.geometry().slot_bytes as u64 {
        true => Ok(Piece { start, len: len as usize }),
        false => Err(io::Error::new(io::ErrorKind::InvalidData, "a message is longer than a slot")),
    }
}
