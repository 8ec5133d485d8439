//! Messages over a non-blocking TCP connection: a label, a length, and that many bytes.
//!
//! To its user a connection is a FIFO of depth one. Data goes straight from and to the user's memory.

use std::io::{self, IoSlice, IoSliceMut};
use std::sync::Arc;

use convoke_proxy::Fd;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use crate::{Carrier, Fifo, Label};

const HEADER_BYTES: usize = 24;

/// The most pieces in one message.
pub const MAX_PIECES: usize = 1000;

/// Some bytes of a message.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// The first byte.
    pub start: *mut u8,
    /// How many.
    pub len: usize,
}

/// The sending half of a connection.
pub struct Sender {
    socket: Arc<Fd>,
    /// What the kernel did not take of the last message, and how much of that it has taken since.
    backlog: Vec<u8>,
    flushed: usize,
    slices: Vec<IoSlice<'static>>,
}

impl Sender {
    /// The sending half of `socket`.
    pub fn new(socket: Arc<Fd>) -> Self {
        Self { socket, backlog: Vec::new(), flushed: 0, slices: Vec::new() }
    }

    /// Pushes the backlog on. Returns whether any of it moved.
    pub fn flush(&mut self) -> io::Result<bool> {
        if self.is_flushed() {
            return Ok(false);
        }
        let sent =
            unless_blocked(net::send(&self.socket, &self.backlog[self.flushed..], SendFlags::NOSIGNAL))?;
        self.flushed += sent.unwrap_or(0);
        Ok(sent.is_some())
    }

    /// Whether the kernel has all that was sent, so that the next message may follow.
    pub fn is_flushed(&self) -> bool {
        self.flushed == self.backlog.len()
    }

    /// Sends one message. What the kernel cannot take at once is copied, so the pieces are free on return.
    ///
    /// # Safety
    /// The pieces, of which there are at most [`MAX_PIECES`], are readable.
    pub unsafe fn send(&mut self, label: Label, pieces: &[Piece]) -> io::Result<()> {
        debug_assert!(self.is_flushed());
        let len: usize = pieces.iter().map(|piece| piece.len).sum();
        let mut header = [label[0], label[1], len as u64].map(u64::to_le_bytes);
        let head = Piece { start: header.as_mut_ptr().cast(), len: HEADER_BYTES };
        for piece in [head].iter().chain(pieces) {
            // SAFETY: the caller vouches for the pieces, and the slices are gone before this call returns.
            self.slices.push(IoSlice::new(unsafe { std::slice::from_raw_parts(piece.start, piece.len) }));
        }
        let sent = unless_blocked(net::sendmsg(
            &self.socket,
            &self.slices,
            &mut Default::default(),
            SendFlags::NOSIGNAL,
        ));
        self.backlog.clear();
        self.flushed = 0;
        if let Ok(sent) = sent {
            let mut rest = &mut self.slices[..];
            IoSlice::advance_slices(&mut rest, sent.unwrap_or(0));
            rest.iter().for_each(|slice| self.backlog.extend_from_slice(slice));
        }
        self.slices.clear();
        sent.map(drop)
    }
}

/// Gives the connection once a peer has made it.
pub type Listener = Box<dyn FnMut() -> Option<Arc<Fd>> + Send>;

/// The receiving half of a connection, which may not exist yet.
pub struct Receiver {
    socket: Option<Arc<Fd>>,
    listener: Listener,
    header: [[u8; 8]; 3],
    /// Bytes of the current message so far, with its header.
    filled: usize,
    slices: Vec<IoSliceMut<'static>>,
}

impl Receiver {
    /// The receiving half of the connection that `listener` gives.
    pub fn new(listener: Listener) -> Self {
        Self { socket: None, listener, header: Default::default(), filled: 0, slices: Vec::new() }
    }

    /// Reads on in the current message: its header, then into `pieces`. Returns whether anything came.
    ///
    /// # Safety
    /// The pieces, of which there are at most [`MAX_PIECES`], are writable and do not overlap.
    pub unsafe fn receive(&mut self, pieces: &[Piece]) -> io::Result<bool> {
        let wanted = HEADER_BYTES + pieces.iter().map(|piece| piece.len).sum::<usize>();
        if self.socket.is_none() {
            self.socket = (self.listener)();
        }
        let Some(socket) = self.socket.as_ref().filter(|_| self.filled < wanted) else { return Ok(false) };
        let head = Piece { start: self.header.as_mut_ptr().cast(), len: HEADER_BYTES };
        for piece in [head].iter().chain(pieces) {
            // SAFETY: the caller vouches for the pieces, and the slices are gone before this call returns.
            self.slices
                .push(IoSliceMut::new(unsafe { std::slice::from_raw_parts_mut(piece.start, piece.len) }));
        }
        let mut rest = &mut self.slices[..];
        IoSliceMut::advance_slices(&mut rest, self.filled);
        let read =
            net::recvmsg(socket, rest, &mut Default::default(), RecvFlags::empty()).map(|read| read.bytes);
        self.slices.clear();
        match unless_blocked(read)? {
            Some(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            Some(bytes) => {
                self.filled += bytes;
                Ok(true)
            }
            None => Ok(false),
        }
    }

    /// The current message's label and length, once they are here. The length is the peer's word.
    pub fn header(&self) -> Option<(Label, u64)> {
        let [first, second, len] = self.header.map(u64::from_le_bytes);
        (self.filled >= HEADER_BYTES).then_some(([first, second], len))
    }

    /// Whether all of the current message is here.
    pub fn is_complete(&self) -> bool {
        self.header().is_some_and(|(_, len)| (self.filled - HEADER_BYTES) as u64 == len)
    }

    /// Goes on to the next message.
    pub fn consume(&mut self) {
        self.filled = 0;
    }
}

/// Carries a FIFO's messages into a connection.
pub struct Outbound {
    /// The far side of the rank's FIFO.
    pub fifo: Fifo,
    /// Where its messages go.
    pub sender: Sender,
}

impl Carrier for Outbound {
    fn carry(&mut self) -> io::Result<bool> {
        let moved = self.sender.flush()?;
        let (true, Some(label), Some([len, _])) =
            (self.sender.is_flushed(), self.fifo.label(), self.fifo.extra())
        else {
            return Ok(moved);
        };
        // SAFETY: the piece is within a slot that is ours until `consume`.
        unsafe { self.sender.send(label, &[slot(&self.fifo, self.fifo.incoming(false), len)?]) }?;
        self.fifo.consume();
        Ok(true)
    }

    fn is_flushed(&self) -> bool {
        self.sender.is_flushed() && self.fifo.label().is_none()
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

    fn is_flushed(&self) -> bool {
        true
    }
}

fn slot(fifo: &Fifo, start: *mut u8, len: u64) -> io::Result<Piece> {
    match len <= fifo.geometry().slot_bytes as u64 {
        true => Ok(Piece { start, len: len as usize }),
        false => Err(io::Error::new(io::ErrorKind::InvalidData, "a message is longer than a slot")),
    }
}

fn unless_blocked(result: rustix::io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Ok(bytes) => Ok(Some(bytes)),
        Err(Errno::AGAIN | Errno::INTR) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

#[cfg(test)]
mod tests;
