//! The task behind each link: makes the connection, then carries envelopes both ways until it ends.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Sender;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::dial::{Backoff, History, Miss};
use super::group::Group;
use super::handshake::Purpose;
use super::health::Health;
use super::message::{Envelope, Fate, Message};
use super::node::Event;
use super::service::{Behind, Service};
use super::socket::{MAX_MESSAGE, Socket, is_shortage};
use crate::config::Config;
use crate::error::{Error, Result, error};

/// How long a peer must refuse connections before that is the error. The real cause is often on its way.
const REFUSAL: Duration = Duration::from_millis(200);

/// The pause between looks at whether a neighbour that should dial us still lives.
const PROBE: Duration = Duration::from_millis(300);

/// How long to wait for receivers when too many descriptors are in flight between this user's processes.
const CONGESTION: Duration = Duration::from_secs(2);

pub(super) struct Link {
    pub service: Arc<Service>,
    pub group: Arc<Group>,
    pub health: Arc<Health>,
    pub peer: usize,
    pub silence: Duration,
}

impl Link {
    /// Runs the link until the peer ends it, which it does soon after `outbox` is closed. The higher
    /// rank dials; the lower gets the socket through `admitted`. `unsent` is dropped once the peer would lose
    /// nothing by the end of this process.
    pub async fn run(
        self,
        mut outbox: UnboundedReceiver<Envelope>,
        admitted: oneshot::Receiver<Socket>,
        unsent: Sender<()>,
    ) {
        if self.group.peers[self.peer].same_process {
            drop(unsent);
            return self.run_in_memory(&mut outbox).await;
        }
        let socket = if self.group.rank > self.peer {
            self.dial().await
        } else {
            tokio::select! {
                biased;
                Ok(socket) = admitted => socket,
                never = self.probe() => match never {},
            }
        };
        socket.keep_alive(self.silence);
        self.health.tell(Event::Linked(self.peer));
        // Only reading finds the end: after a failed write, a goodbye may still be there to read.
        let cause = tokio::select! {
            cause = self.read(&socket) => cause,
            never = self.write(&socket, &mut outbox, unsent) => match never {},
        };
        let fate = match cause.kind() {
            io::ErrorKind::TimedOut | io::ErrorKind::HostUnreachable | io::ErrorKind::NetworkUnreachable => {
                Fate::Unreachable
            }
            _ => Fate::Died,
        };
        self.health.tell(Event::Unlinked(self.peer, fate));
    }

    async fn run_in_memory(&self, outbox: &mut UnboundedReceiver<Envelope>) {
        let door = self.service.wait_for_door(self.group.secret.door(Some(self.peer))).await;
        let Behind::Node(theirs) = door.behind else { return };
        self.health.tell(Event::Linked(self.peer));
        while let Some(envelope) = outbox.recv().await {
            let _ = theirs.send(Event::Heard(self.group.rank, envelope));
        }
        let _ = theirs.send(Event::Unlinked(self.group.rank, Fate::Died));
    }

    /// Goes on trying after a failure, so that the peer can still be told of it.
    async fn dial(&self) -> Socket {
        let target = self.group.target(self.peer, Purpose::Link);
        loop {
            match persist(&self.group, self.peer, || target.dial()).await {
                Ok(socket) => return socket,
                Err(error) => self.health.fail(error),
            };
            sleep(PROBE).await;
        }
    }

    async fn probe(&self) -> Infallible {
        let target = self.group.target(self.peer, Purpose::Link);
        // Unlike a link, a probe is worth no failure when it lacks a descriptor.
        let knock = || async { target.knock().await.map(drop).or_else(Miss::unless_local) };
        loop {
            sleep(PROBE).await;
            if let Err(error) = persist(&self.group, self.peer, knock).await {
                self.health.fail(error);
            }
        }
    }

    async fn read(&self, socket: &Socket) -> io::Error {
        loop {
            let (message, fd) = match socket.receive_with(MAX_MESSAGE).await {
                Ok(received) => received,
                Err(cause) => return cause,
            };
            if matches!(message, Message::Parcel { has_fd: true, .. }) && fd.is_none() {
                // The kernel drops a descriptor that the receiver has no room for.
                let action = format!("receive a descriptor from rank {}", self.peer);
                self.health.fail(Error::system(action, rustix::io::Errno::MFILE));
                continue;
            }
            self.health.tell(Event::Heard(self.peer, Envelope { message, fd, object: None }));
        }
    }

    async fn write(
        &self,
        socket: &Socket,
        outbox: &mut UnboundedReceiver<Envelope>,
        unsent: Sender<()>,
    ) -> Infallible {
        while let Some(Envelope { message, fd, .. }) = outbox.recv().await {
            let (start, mut backoff) = (Instant::now(), Backoff::new());
            while let Err(cause) = socket.send_with(&message, fd.as_ref().map(AsFd::as_fd)).await {
                let congested = cause.raw_os_error() == Some(libc::ETOOMANYREFS);
                if congested && start.elapsed() < CONGESTION {
                    backoff.pause().await;
                    continue;
                }
                if congested || is_shortage(&cause) {
                    self.health.fail(Error::system(format_args!("write to rank {}", self.peer), cause));
                }
                break;
            }
        }
        socket.finish();
        drop(unsent);
        pending().await
    }
}

impl Miss {
    fn unless_local(self) -> Result<(), Self> {
        if let Self::Fatal(_) = self { Ok(()) } else { Err(self) }
    }
}

/// Repeats an `attempt` to reach `peer` for as long as the peer may only be late.
pub(super) async fn persist<T, F>(group: &Group, peer: usize, attempt: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<T, Miss>>,
{
    let (mut backoff, mut history, mut refused) = (Backoff::new(), History::default(), None);
    let why = loop {
        match attempt().await.map_err(|miss| history.weigh(miss)) {
            Ok(value) => return Ok(value),
            Err(Miss::Fatal(error)) => return Err(error),
            Err(Miss::Silent(why)) => break why,
            Err(Miss::Refused(why)) if refused.get_or_insert_with(Instant::now).elapsed() > REFUSAL => {
                break why;
            }
            Err(Miss::Unknown) => refused = None,
            Err(_) => {}
        }
        backoff.pause().await;
    };
    let or_else = if group.is_near(peer) { "" } else { ", or is out of reach (see NCCL_SOCKET_IFNAME)" };
    Err(error!(Remote, "{} has ended{or_else}: {why}", group.name(peer)).losing(peer))
}

/// How long a host may be silent before it counts as lost. A message sent meanwhile starts the kernel's
/// count again, so twice the longest must stay under the 30 s that are promised.
pub(super) fn silence(config: &Config) -> Duration {
    config.start_up().clamp(Duration::from_secs(2), Duration::from_secs(14))
}
