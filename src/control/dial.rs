//! The caller's side of a connection: finds the address at which a door really is.
//!
//! Addresses are tried in turn, without waiting long for any. The first callee to prove that it knows the
//! secret wins, so an address that leads to another process, or nowhere, does no harm.

use std::io;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::PROTOCOL;
use super::address::Address;
use super::handshake::{Hello, MAX_GREETING, Proof, Purpose, Reply, Secret, Side};
use super::socket::{Socket, garbled, is_shortage};
use crate::error::{Error, error};

/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(250);

/// How long one address may take to connect, and then to answer.
const ATTEMPT: Duration = Duration::from_secs(10);

/// A door, and the ways to it.
#[derive(Clone)]
pub(super) struct Target {
    pub addresses: Vec<Address>,
    pub secret: Secret,
    pub from: usize,
    /// `None` is the root.
    pub to: Option<usize>,
    pub purpose: Purpose,
}

/// Why no connection was made.
#[derive(Debug)]
pub(super) enum Miss {
    /// Nobody of ours listens there.
    Refused(String),
    /// As `Refused`, but at some address not even a kernel answered: the host is down, or packets are dropped.
    Silent(String),
    /// A service proxy answered, but has no such door.
    Unknown,
    /// The attempt was cut short, and another may do better.
    Again(String),
    /// No other attempt will do better.
    Fatal(Error),
}

/// The attempts at one door since its last answer, to tell a lasting silence from a passing one.
#[derive(Default)]
pub(super) struct History {
    unanswered: usize,
    /// Those of them in which a kernel took our call.
    connected: usize,
}

/// Pauses between attempts, which start short.
pub(super) struct Backoff(Duration);

impl Target {
    /// Makes one attempt at each address.
    pub async fn dial(&self) -> Result<Socket, Miss> {
        let (socket, proof) = self.knock().await?;
        // No time limit: once the proof is sent, the callee would take our leaving for a death.
        let welcome = async {
            socket.send(&proof).await?;
            socket.receive(MAX_GREETING).await
        };
        match welcome.await {
            Ok(Reply::Welcome) => Ok(socket),
            Ok(_) => Err(Miss::Again(garbled().to_string())),
            Err(cause) => Err(Miss::Again(cause.to_string())),
        }
    }

    /// Finds the door without entering. Returns the connection, and the proof that would let us in.
    pub async fn knock(&self) -> Result<(Socket, Proof), Miss> {
        let (mut untried, mut attempts) = (self.addresses.iter(), JoinSet::new());
        let (mut worst, is_found) = (None, watch::Sender::new(false));
        loop {
            if let Some(&address) = untried.next() {
                let hello = Hello::new(self.secret.door(self.to), self.from, self.purpose)
                    .map_err(|cause| Miss::Fatal(Error::system("draw a random number", cause)))?;
                let (secret, is_found) = (self.secret, is_found.subscribe());
                attempts.spawn(async move {
                    let greeting = greet(connect(address, is_found).await?, address, secret, hello);
                    timeout(ATTEMPT, greeting)
                        .await
                        .unwrap_or(Err(Miss::Again(format!("{address}: no answer"))))
                });
            }
            let outcome = tokio::select! {
                outcome = attempts.join_next() => outcome,
                () = sleep(STAGGER), if untried.len() > 0 => continue,
            };
            let miss = match outcome {
                Some(Ok(Ok(found))) => return Ok(found),
                Some(Ok(Err(miss))) => miss,
                Some(Err(cause)) => Miss::Again(cause.to_string()),
                None => return Err(worst.unwrap_or(Miss::Refused("it has no network address".into()))),
            };
            if matches!(miss, Miss::Unknown) {
                is_found.send_replace(true);
            }
            worst = Some(miss.beside(worst));
        }
    }
}

/// Once a service proxy `is_found` at another address, this one gets little more time: the door may open any moment.
async fn connect(address: Address, mut is_found: watch::Receiver<bool>) -> Result<Socket, Miss> {
    let outrun = async {
        let _ = is_found.wait_for(|&is_found| is_found).await;
        sleep(STAGGER).await;
    };
    let outcome = tokio::select! {
        biased;
        outcome = Socket::connect(address) => outcome,
        _ = timeout(ATTEMPT, outrun) => Err(io::ErrorKind::TimedOut.into()),
    };
    outcome.map_err(|cause| match cause.kind() {
        _ if is_shortage(&cause) => Miss::Fatal(Error::system("open a socket", cause)),
        io::ErrorKind::TimedOut => Miss::Silent(format!("{address}: no answer, as behind a firewall")),
        io::ErrorKind::WouldBlock | io::ErrorKind::ConnectionReset => {
            Miss::Again(format!("{address}: {cause}"))
        }
        _ => Miss::Refused(format!("{address}: {cause}")),
    })
}

async fn greet(
    socket: Socket,
    address: Address,
    secret: Secret,
    hello: Hello,
) -> Result<(Socket, Proof), Miss> {
    let again = |cause: io::Error| Miss::Again(format!("{address}: {cause}"));
    let refused = |cause: io::Error| Miss::Refused(format!("{address}: {cause}"));
    socket.send(&hello).await.map_err(again)?;
    match socket.receive(MAX_GREETING).await {
        Ok(Reply::Challenge(nonce, proof)) if secret.verify(Side::Callee, &hello, &nonce, &proof) => {
            Ok((socket, secret.prove(Side::Caller, &hello, &nonce)))
        }
        Ok(Reply::Unknown) => Err(Miss::Unknown),
        Ok(Reply::Protocol(theirs)) => Err(Miss::Fatal(error!(
            InvalidUsage,
            "the process at {address} speaks version {theirs} of convoke's protocol and rank {} version \
             {PROTOCOL}; all ranks need the same release",
            hello.from
        ))),
        Ok(_) => Err(refused(garbled())),
        Err(cause) if cause.kind() == io::ErrorKind::InvalidData => Err(refused(cause)),
        Err(cause) => Err(again(cause)),
    }
}

impl Miss {
    /// What this miss and an `earlier` one at another address come to.
    fn beside(self, earlier: Option<Self>) -> Self {
        match (earlier, self) {
            (Some(Self::Refused(first)), Self::Refused(second)) => {
                Self::Refused(format!("{first}; {second}"))
            }
            (
                Some(Self::Refused(first) | Self::Silent(first)),
                Self::Refused(second) | Self::Silent(second),
            ) => Self::Silent(format!("{first}; {second}")),
            (Some(earlier), later) if earlier.weight() >= later.weight() => earlier,
            (_, later) => later,
        }
    }

    fn weight(&self) -> u8 {
        match self {
            Self::Refused(_) | Self::Silent(_) => 0,
            Self::Unknown => 1,
            Self::Again(_) => 2,
            Self::Fatal(_) => 3,
        }
    }
}

impl History {
    /// Passes `miss` on, but a silence only after another attempt that got no answer.
    ///
    /// A host that drops off the network leaves at most one call hanging. More are the mark of a stopped process, whose
    /// silence means nothing: our own calls fill its queue, and then its kernel drops the rest.
    pub fn weigh(&mut self, miss: Miss) -> Miss {
        if !matches!(miss, Miss::Silent(_) | Miss::Again(_)) {
            *self = Self::default();
            return miss;
        }
        self.unanswered += 1;
        self.connected += usize::from(matches!(miss, Miss::Again(_)));
        match miss {
            Miss::Silent(why) if self.unanswered == 1 || self.connected > 1 => Miss::Again(why),
            miss => miss,
        }
    }
}

impl Backoff {
    pub fn new() -> Self {
        Self(Duration::from_millis(2))
    }

    pub async fn pause(&mut self) {
        sleep(self.0).await;
        self.0 = (self.0 * 3 / 2).min(Duration::from_millis(250));
    }
}
