//! A rank's side of the rendezvous: finds the root, or opens it, and asks until it has an answer.

use std::future::pending;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::address::{Address, hostname, is_local};
use super::dial::{Backoff, History, Miss, Target};
use super::group::Card;
use super::handshake::{Purpose, random};
use super::id::{Ticket, UniqueId, Venue};
use super::listen::Listener;
use super::root::Root;
use super::roster::{Answer, Claim, Table};
use super::secret_file::HOW_TO_SHARE;
use super::service::{Behind, Listening, Service, on_any_address};
use super::socket::MAX_MESSAGE;
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result, error};

/// How long past its deadline a rank waits for the root to say who is absent.
const OVERTIME: Duration = Duration::from_secs(1);

/// How long rank 0 waits for its port, which the previous root may be about to close.
const PORT_RELEASE: Duration = Duration::from_millis(500);

/// The pause before each of rank 0's calls at a meeting place that is not on its host.
const RIVAL_SEARCH: Duration = Duration::from_secs(2);

pub(super) struct CheckIn {
    pub service: Arc<Service>,
    pub ticket: Ticket,
    rank: usize,
    ranks: usize,
    token: u64,
    started: Instant,
    deadline: Instant,
    silence: Duration,
}

impl CheckIn {
    pub fn new(id: &UniqueId, rank: usize, ranks: usize, config: &Config) -> Result<Self> {
        let token = random().map_err(|cause| Error::system("draw a random number", cause))?;
        let started = Instant::now();
        Ok(Self {
            ticket: id.ticket()?,
            service: Service::get()?,
            rank,
            ranks,
            token: u64::from_ne_bytes(token),
            started,
            deadline: started + config.start_up(),
            silence: super::link::silence(config),
        })
    }

    /// Asks for the table. With an error in place of the `card`, it withdraws this rank instead.
    pub async fn ask(&self, card: Result<Card>) -> Result<Arc<Table>> {
        let (mut backoff, mut trouble) = (Backoff::new(), String::from("no answer"));
        let (mut history, mut has_found_job) = (History::default(), false);
        let mut claim =
            Claim { rank: self.rank, ranks: self.ranks, token: self.token, patience: Duration::ZERO, card };
        while let Ok(outcome) = timeout_at(self.deadline + OVERTIME, self.ask_once(&mut claim)).await {
            has_found_job &= matches!(outcome, Err(Miss::Unknown));
            match outcome.map_err(|miss| history.weigh(miss)) {
                Ok(Answer::Table(table)) if table.cards.len() == self.ranks => return Ok(table),
                Ok(Answer::Table(_)) => {
                    return Err(error!(Remote, "{} sent a table of the wrong size", self.host()));
                }
                Ok(Answer::Failure(error)) | Err(Miss::Fatal(error)) => return Err(error),
                Ok(Answer::Retry) => trouble = "it is busy with other ranks".into(),
                Err(Miss::Again(why)) => trouble = why,
                Err(Miss::Refused(why) | Miss::Silent(why)) if self.is_fixed() => trouble = why,
                Err(Miss::Unknown) if self.is_fixed() => {
                    // Once may be a root that has opened between our two calls.
                    let was_found = std::mem::replace(&mut has_found_job, self.finds_signpost().await);
                    if was_found && has_found_job {
                        let rank = self.rank;
                        return Err(error!(
                            InvalidUsage,
                            "rank {rank} has another secret than rank 0: {HOW_TO_SHARE}"
                        ));
                    }
                    trouble = "another job listens there".into();
                }
                Err(Miss::Refused(why) | Miss::Silent(why)) => {
                    return Err(error!(
                        Remote,
                        "{} has ended, or is out of reach (see NCCL_SOCKET_IFNAME): {why}",
                        self.host()
                    ));
                }
                Err(Miss::Unknown) => {
                    return Err(error!(
                        InvalidUsage,
                        "the unique id has been used already; each communicator needs its own"
                    ));
                }
            }
            if claim.patience.is_zero() && Instant::now() >= self.deadline + OVERTIME / 2 {
                break;
            }
            backoff.pause().await;
        }
        Err(error!(
            Timeout,
            "{} was not reached before the deadline for start-up (CONVOKE_TIMEOUT): {trouble}",
            self.host()
        ))
    }

    async fn ask_once(&self, claim: &mut Claim) -> Result<Answer, Miss> {
        claim.patience = self.patience();
        match self.own_root()? {
            Some(root) => Ok(self.ask_own(&root, claim).await),
            None if self.ticket.venue == Venue::Private => Err(Miss::Unknown),
            None => self.ask_at(self.ticket.places(), claim).await,
        }
    }

    /// A meeting place that is no address of this host may be forwarded to it. It may also have a rank 0 of its own,
    /// to which the others go. So rank 0 claims its seat there too: its own root would turn that call away.
    async fn ask_own(&self, root: &Root, claim: &Claim) -> Answer {
        let mut foreign = None;
        let rival = async {
            if self.rank != 0 || !self.is_fixed() {
                return pending().await;
            }
            loop {
                sleep(RIVAL_SEARCH).await;
                let places: Vec<_> = self.ticket.places().into_iter().filter(Address::is_tcp).collect();
                if places.is_empty() || places.iter().any(is_local) {
                    return pending().await;
                }
                foreign = Some(places[0]);
                if let Ok(Answer::Failure(error)) = self.ask_at(places, &mut claim.clone()).await {
                    root.fail(error);
                }
            }
        };
        let answer = tokio::select! {
            biased;
            answer = root.ask(claim) => answer,
            never = rival => never,
        };
        match (answer, foreign) {
            (Answer::Failure(error), Some(place)) if error.kind() == ErrorKind::Timeout => {
                Answer::Failure(error!(
                    Timeout,
                    "{error}. They look for rank 0 at {place}, but it runs on {}, which does not have that address",
                    hostname()
                ))
            }
            (answer, _) => answer,
        }
    }

    async fn ask_at(&self, addresses: Vec<Address>, claim: &mut Claim) -> Result<Answer, Miss> {
        let secret = self.ticket.secret;
        let socket =
            Target { addresses, secret, from: self.rank, to: None, purpose: Purpose::CheckIn }.dial().await?;
        socket.keep_alive(self.silence);
        claim.patience = self.patience();
        let answer = async {
            socket.send(claim).await?;
            socket.receive(MAX_MESSAGE).await
        };
        let died = |cause| error!(Remote, "{} died while ranks were joining: {cause}", self.host());
        answer.await.map_err(|cause| Miss::Fatal(died(cause)))
    }

    /// Whether this job's root is at the meeting place, whatever its secret.
    async fn finds_signpost(&self) -> bool {
        let Some(secret) = self.ticket.signpost else { return false };
        let (addresses, from) = (self.ticket.places(), self.rank);
        let target = Target { addresses, secret, from, to: None, purpose: Purpose::CheckIn };
        timeout_at(self.deadline, target.knock()).await.is_ok_and(|found| found.is_ok())
    }

    /// The root, if it is in this process or this rank is the one to open it.
    fn own_root(&self) -> Result<Option<Arc<Root>>, Miss> {
        if let Some(Behind::Root(root)) =
            self.service.door(self.ticket.secret.door(None)).map(|door| door.behind)
        {
            return Ok(Some(root));
        }
        let (Venue::Fixed { named, .. }, 0) = (self.ticket.venue, self.rank) else { return Ok(None) };
        let places = self.ticket.places();
        let Some((&unix, tcp)) = places.split_first() else { return Ok(None) };
        let mut listeners = match Listener::bind(&self.service, unix) {
            Ok(listener) => vec![listener],
            // The previous communicator's root, or that of a rival rank 0. Its answer will tell.
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => return Ok(None),
            Err(cause) => return Err(Miss::Fatal(Error::system("listen on a Unix socket", cause))),
        };
        listeners.extend(self.bind_first(tcp, named)?);
        Root::open(&self.service, &self.ticket, listeners, Listening::default())
            .map(Some)
            .map_err(Miss::Fatal)
    }

    /// Listens at the first of `addresses` that is free, if there are any.
    fn bind_first(&self, addresses: &[Address], named: bool) -> Result<Option<Listener>, Miss> {
        let mut refusal = None;
        for &address in addresses {
            match self.bind(address, named) {
                Ok(listener) => return Ok(Some(listener)),
                Err(cause) => _ = refusal.get_or_insert((address, cause)),
            }
        }
        let Some((address, cause)) = refusal else { return Ok(None) };
        if cause.kind() == io::ErrorKind::AddrInUse && self.started.elapsed() < PORT_RELEASE {
            return Err(Miss::Again(cause.to_string()));
        }
        Err(Miss::Fatal(Error::system(format_args!("listen for the other ranks at {address}"), cause)))
    }

    /// Listens at `address`; or at its port on every interface, if others may know this host by another.
    fn bind(&self, address: Address, named: bool) -> io::Result<Listener> {
        let Address::Tcp(tcp) = address else { return Listener::bind(&self.service, address) };
        let on = |ip: IpAddr| Listener::bind(&self.service, Address::Tcp((ip, tcp.port()).into()));
        if named {
            return on_any_address(on);
        }
        on(tcp.ip()).or_else(|cause| match cause.kind() {
            io::ErrorKind::AddrNotAvailable if !tcp.ip().is_loopback() => on_any_address(on),
            _ => Err(cause),
        })
    }

    fn patience(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    fn is_fixed(&self) -> bool {
        matches!(self.ticket.venue, Venue::Fixed { .. })
    }

    /// Who has the root.
    fn host(&self) -> &'static str {
        if self.is_fixed() { "rank 0" } else { "the process that made the unique id" }
    }
}
