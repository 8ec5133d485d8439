//! The callee's side of a connection: accepts, and lets in those who know a door's secret.
//!
//! Each handshake has its own task and a deadline, and the oldest makes way when there are too many, so
//! strangers can neither delay a job nor use up its descriptors. A rank that is turned out dials again.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use convoke_proxy::Fd;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SocketFlags, accept_with};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{AbortHandle, yield_now};
use tokio::time::{Instant, sleep, timeout};

use super::address::Address;
use super::handshake::{Hello, MAX_GREETING, Reply, Side, random};
use super::service::{Service, descriptor_share};
use super::socket::{self, Socket, garbled, is_shortage};
use super::{MAGIC, PROTOCOL};
use crate::error::Error;

/// How long a caller has to prove itself.
const HANDSHAKE: Duration = Duration::from_secs(10);

/// How long a caller is kept waiting for a rank that has not opened its door yet.
const EARLY: Duration = Duration::from_secs(1);

/// The pause after `accept` has failed.
const RESPITE: Duration = Duration::from_millis(20);

pub(super) struct Listener {
    fd: AsyncFd<Fd>,
    address: Address,
}

impl Listener {
    /// Listens at `address`, for `service`. The unspecified IPv6 address stands for IPv4 as well.
    pub fn bind(service: &Service, mut address: Address) -> io::Result<Self> {
        let (fd, local) = socket::open(address)?;
        let socket = SockRef::from(&fd);
        if let Address::Tcp(address) = address {
            socket.set_reuse_address(true)?;
            if address.is_ipv6() {
                socket.set_only_v6(false)?;
            }
        }
        socket.bind(&local)?;
        socket.listen(i32::MAX)?;
        if let Some(bound) = socket.local_addr()?.as_socket() {
            address = Address::Tcp(bound);
        }
        let _context = service.runtime().enter();
        Ok(Self { fd: socket::register(fd)?, address })
    }

    /// The address, with the port that the kernel chose.
    pub fn address(&self) -> Address {
        self.address
    }

    pub async fn serve(self, service: Arc<Service>) {
        let mut pending = VecDeque::<(Instant, AbortHandle)>::new();
        loop {
            let accepted = self.fd.async_io(Interest::READABLE, accept).await;
            pending.retain(|(_, task)| !task.is_finished());
            let crowded = match accepted.and_then(socket::register) {
                Ok(fd) => {
                    let task = tokio::spawn(timeout(HANDSHAKE, admit(service.clone(), fd, self.address)));
                    pending.push_back((Instant::now(), task.abort_handle()));
                    pending.len() > descriptor_share(8)
                }
                Err(cause) => {
                    let loiterer = pending.front().is_some_and(|(since, _)| since.elapsed() > EARLY);
                    if is_shortage(&cause) && !loiterer {
                        service.starve(&Error::system("accept a connection", cause));
                    }
                    sleep(RESPITE).await;
                    loiterer
                }
            };
            if crowded && let Some((_, oldest)) = pending.pop_front() {
                oldest.abort();
            }
            yield_now().await;
        }
    }
}

fn accept(listener: &Fd) -> io::Result<Fd> {
    // A process without a spare descriptor gets EMFILE even when nobody is calling, so look first.
    if poll(&mut [PollFd::new(listener, PollFlags::IN)], Some(&Timespec::default()))? == 0 {
        return Err(io::ErrorKind::WouldBlock.into());
    }
    Fd::open(|| Ok(accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?))
}

async fn admit(service: Arc<Service>, fd: AsyncFd<Fd>, address: Address) -> io::Result<()> {
    let socket = Socket::connected(fd, address)?;
    let hello: Hello = socket.receive(MAX_GREETING).await?;
    if hello.magic != MAGIC {
        return Err(garbled());
    }
    let door = match hello.door.rank {
        Some(_) => timeout(EARLY, service.wait_for_door(hello.door)).await.ok(),
        None => service.door(hello.door),
    };
    let Some(door) = door else { return socket.send(&Reply::Unknown).await };
    if hello.protocol != PROTOCOL {
        return socket.send(&Reply::Protocol(PROTOCOL)).await;
    }
    let nonce = random()?;
    socket.send(&Reply::Challenge(nonce, door.secret.prove(Side::Callee, &hello, &nonce))).await?;
    if !door.secret.verify(Side::Caller, &hello, &nonce, &socket.receive(MAX_GREETING).await?) {
        return Err(garbled());
    }
    socket.send(&Reply::Welcome).await?;
    // Nothing is awaited in between, so the door has the socket before any later news of the caller.
    door.enter(&service, &hello, socket);
    Ok(())
}
