//! A withdrawal by a process that cannot start its service proxy: it needs no thread, and one descriptor.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use serde::Serialize;
use socket2::SockRef;

use super::address::Address;
use super::handshake::{Hello, MAX_GREETING, Purpose, Reply, Secret, Side, random};
use super::id::Ticket;
use super::roster::Claim;
use super::socket::{self, garbled};
use crate::error::Error;

/// The longest wait for any one step at one address.
const STEP: Duration = Duration::from_millis(250);

/// The pause before the addresses are tried again.
const PAUSE: Duration = Duration::from_millis(20);

/// Tells the root that `rank` has failed, if it can be reached within `patience`.
pub(super) fn say(ticket: &Ticket, rank: usize, ranks: usize, error: Error, patience: Duration) {
    let token = u64::from_ne_bytes(random().unwrap_or_default());
    let claim = Claim { rank, ranks, token, patience, card: Err(error) };
    let (places, since) = (ticket.places(), Instant::now());
    for (turn, &address) in places.iter().enumerate().cycle() {
        if since.elapsed() > patience || call(address, ticket.secret, &claim).is_ok() {
            return;
        }
        if turn + 1 == places.len() {
            std::thread::sleep(PAUSE);
        }
    }
}

fn call(address: Address, secret: Secret, claim: &Claim) -> io::Result<()> {
    let (fd, target) = socket::open(address)?;
    let socket = SockRef::from(&fd);
    // This leaves the socket blocking.
    socket.connect_timeout(&target, STEP)?;
    socket.set_read_timeout(Some(STEP))?;
    socket.set_write_timeout(Some(STEP))?;
    socket::check_user(&fd, address)?;

    let hello = Hello::new(secret.door(None), claim.rank, Purpose::CheckIn)?;
    send(&socket, &hello)?;
    match receive(&socket)? {
        Reply::Challenge(nonce, proof) if secret.verify(Side::Callee, &hello, &nonce, &proof) => {
            send(&socket, &secret.prove(Side::Caller, &hello, &nonce))?;
        }
        _ => return Err(garbled()),
    }
    match receive(&socket)? {
        Reply::Welcome => send(&socket, claim),
        _ => Err(garbled()),
    }
}

fn send(socket: &socket2::Socket, message: &impl Serialize) -> io::Result<()> {
    let frame = socket::frame(message)?;
    let sent = socket.send_with_flags(&frame, libc::MSG_NOSIGNAL)?;
    if sent == frame.len() { Ok(()) } else { Err(io::ErrorKind::TimedOut.into()) }
}

fn receive(mut socket: &socket2::Socket) -> io::Result<Reply> {
    let (mut len, mut room) = ([0; 4], [0; MAX_GREETING]);
    socket.read_exact(&mut len)?;
    let body = room.get_mut(..u32::from_le_bytes(len) as usize).ok_or_else(garbled)?;
    socket.read_exact(body)?;
    postcard::from_bytes(body).map_err(|_| garbled())
}
