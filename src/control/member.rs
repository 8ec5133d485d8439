//! A rank's membership of a communicator: blocking calls for the threads that set it up and end it.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use convoke_proxy::{Epoch, Fd};
use crossbeam_channel::Receiver;
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;
use tokio::time::{sleep_until, timeout};

use super::address::{host_key, hostname};
use super::check_in::CheckIn;
use super::dial::Miss;
use super::group::{Card, Group, Peer, strides};
use super::handshake::Purpose;
use super::health::{Health, check_rank, for_peers};
use super::id::{UniqueId, Venue};
use super::link::persist;
use super::mailbox::Parcel;
use super::message::{Departure, Envelope, Message, Topic};
use super::node::{Event, Node};
use super::service::{Listening, Service};
use super::socket::MAX_MESSAGE;
use super::{inherit, last_word};
use crate::config::Config;
use crate::error::{Error, Result, error};

/// How long a rank that has failed spends on telling the root.
const WITHDRAWAL: Duration = Duration::from_secs(1);

/// How long a rank that is dropped waits for its own service proxy to send its goodbye, and how long a failed one
/// does, whose abort must be quick.
const GOODBYE: Duration = Duration::from_secs(1);
const HASTY_GOODBYE: Duration = Duration::from_millis(50);

/// Each method that blocks has the deadline of start-up, and returns the first cause once the rank fails.
pub(crate) struct Member {
    service: Arc<Service>,
    group: Arc<Group>,
    health: Arc<Health>,
    patience: Duration,
    /// Empty if all ranks are on this host.
    listening: Listening,
    /// See [`Node::start`].
    all_sent: Receiver<()>,
}

impl Member {
    /// Meets the other ranks of `id`.
    pub fn join(
        id: &UniqueId,
        rank: usize,
        ranks: usize,
        config: &Config,
        health: Arc<Health>,
    ) -> Result<Self> {
        check_rank(rank, ranks)?;
        let prepare = || {
            health.check()?;
            let _spare = spare_descriptor();
            let check_in = CheckIn::new(id, rank, ranks, config)?;
            Ok((own_card(&check_in, config)?, check_in))
        };
        let ((card, listening), check_in) = prepare().map_err(|error| {
            Self::withdraw(id, rank, ranks, config, &error);
            health.fail(error)
        })?;
        let (service, deadline) = (check_in.service.clone(), Instant::now() + config.start_up());
        let (own, config, reprieve) = (health.clone(), config.clone(), service.reprieve());
        // The task outlives a caller that gives up, so that the others are told, by the root or the node.
        let member = run(&service, &health, deadline, async move {
            let _reprieve = reprieve;
            let withdrawal = async {
                let error = own.failure().await;
                timeout(WITHDRAWAL, check_in.ask(Err(for_peers(rank, &error)))).await.unwrap_or(Err(error))
            };
            let table = tokio::select! {
                biased;
                table = check_in.ask(Ok(card)) => table,
                table = withdrawal => table,
            }?;
            let group =
                Group::new(rank, check_in.ticket.secret.derive("session", &table.session), &table.cards);
            Self::start(check_in.service, group, listening, &config, own)
        })?;
        member.linked()
    }

    /// Tells the other ranks, if that can be done quickly, that this one failed before it could join.
    pub fn withdraw(id: &UniqueId, rank: usize, ranks: usize, config: &Config, error: &Error) {
        let (spare, error) = (spare_descriptor(), for_peers(rank, error));
        let check_in = CheckIn::new(id, rank, ranks, config);
        drop(spare);
        let Ok(check_in) = check_in else {
            if let (Ok(ticket), Ok(())) = (id.ticket(), Epoch::now().check()) {
                last_word::say(&ticket, rank, ranks, error, WITHDRAWAL);
            }
            return;
        };
        let service = check_in.service.clone();
        let (running, ended) = crossbeam_channel::bounded::<()>(0);
        service.runtime().spawn(async move {
            let _running = running;
            let _ = timeout(WITHDRAWAL, check_in.ask(Err(error))).await;
        });
        let _ = ended.recv_timeout(WITHDRAWAL);
    }

    /// Joins the communicator whose rank `i` is `members[i]` of this one, which may have failed. All
    /// members pass the same `salt`, and another one each time.
    pub fn derive(&self, members: &[usize], salt: u64, config: &Config, health: Arc<Health>) -> Result<Self> {
        let child = self.derive_unlinked(members, salt, config, health)?;
        let side = |member: &Self| (member.group.clone(), member.health.clone());
        let watch = self.service.runtime().spawn(inherit::losses(side(self), members.to_vec(), side(&child)));
        let linked = child.linked();
        watch.abort();
        linked
    }

    /// The part of [`derive`](Self::derive) that waits for nobody. From here on the others hear of a failure.
    pub fn derive_unlinked(
        &self,
        members: &[usize],
        salt: u64,
        config: &Config,
        health: Arc<Health>,
    ) -> Result<Self> {
        let group = self.group.subset(members, salt).ok_or_else(|| {
            error!(
                InvalidArgument,
                "the new ranks must be distinct old ones, and include rank {}",
                self.rank()
            )
        })?;
        Self::start(self.service.clone(), group, self.listening.clone(), config, health)
    }

    fn start(
        service: Arc<Service>,
        group: Group,
        listening: Listening,
        config: &Config,
        health: Arc<Health>,
    ) -> Result<Self> {
        let listening =
            if group.peers.iter().any(|peer| peer.host > 0) { listening } else { Listening::default() };
        let group = Arc::new(group);
        let all_sent = Node::start(&service, &group, &health, config, listening.clone())?;
        Ok(Self { service, group, health, patience: config.start_up(), listening, all_sent })
    }

    /// Waits for the links, without which a death would go unnoticed.
    pub fn linked(self) -> Result<Self> {
        self.health.wait(self.deadline(), |mailbox| {
            mailbox.unlinked.first().map_or(Ok(()), |&peer| Err(Some(peer)))
        })?;
        let Group { rank, peers, neighbours, .. } = &*self.group;
        tracing::debug!("rank {rank} of {} is linked to ranks {neighbours:?}", peers.len());
        Ok(self)
    }

    pub fn rank(&self) -> usize {
        self.group.rank
    }

    /// All ranks, this one included.
    pub fn peers(&self) -> &[Peer] {
        &self.group.peers
    }

    /// Hands `parcel` to a rank of this host, without waiting for it.
    pub fn send(&self, peer: usize, parcel: Parcel) -> Result<()> {
        self.check_near(peer)?;
        self.post(peer, Topic::Direct, parcel)
    }

    /// The next parcel from a rank of this host.
    pub fn receive(&self, peer: usize) -> Result<Parcel> {
        self.check_near(peer)?;
        self.collect(peer, Topic::Direct, self.deadline())
    }

    /// Every rank's value, in rank order. No rank returns before all have called.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, mine: &T) -> Result<Vec<T>> {
        let Group { ring, place, .. } = &*self.group;
        let (ranks, deadline) = (ring.len(), self.deadline());
        let at = |offset: usize| ring[(place + offset) % ranks];
        let unreadable =
            |peer| self.health.fail(error!(Mismatch, "rank {peer} is at another step of start-up"));
        // Bruck's algorithm: `values[i]` is that of the rank `i` places on, and each round doubles them.
        let mut values = vec![ByteBuf::from(encode(mine)?)];
        for stride in strides(ranks) {
            let count = stride.min(ranks - stride);
            let parcel = Parcel { bytes: encode(&&values[..count])?, ..Parcel::default() };
            self.post(at(ranks - stride), Topic::AllGather, parcel)?;
            let bytes = self.collect(at(stride), Topic::AllGather, deadline)?.bytes;
            let more = postcard::from_bytes::<Vec<ByteBuf>>(&bytes).ok().filter(|more| more.len() == count);
            values.extend(more.ok_or_else(|| unreadable(at(stride)))?);
        }
        let mut values: Vec<_> = (0..ranks).map(at).zip(values).collect();
        values.sort_unstable_by_key(|(rank, _)| *rank);
        values
            .iter()
            .map(|(rank, bytes)| postcard::from_bytes(bytes).map_err(|_| unreadable(*rank)))
            .collect()
    }

    /// A non-blocking TCP connection to `peer`, with `TCP_NODELAY`. Needs only the peer's service proxy.
    pub fn dial(&self, peer: usize, channel: u32) -> Result<Fd> {
        check_rank(peer, self.peers().len())?;
        self.health.check()?;
        let (group, health, deadline) = (self.group.clone(), self.health.clone(), self.deadline());
        run(&self.service, &self.health, deadline, async move {
            let target = group.target(peer, Purpose::Data(channel));
            // A goodbye counts only between attempts: the peer may take our call and then leave.
            let attempt = || async {
                let gone = health.mailbox().gone.get(&peer).cloned();
                gone.map_or(Ok(()), |error| Err(Miss::Fatal(error)))?;
                target.dial().await
            };
            tokio::select! {
                socket = persist(&group, peer, attempt) => Ok(socket?.into_fd()),
                error = health.failure() => Err(error),
                () = sleep_until(deadline.into()) => {
                    let name = group.name(peer);
                    Err(error!(Timeout, "{name} took no connection before the deadline (CONVOKE_TIMEOUT)"))
                }
            }
        })
    }

    /// Waits for the other end of `peer`'s [`dial`](Self::dial).
    pub fn accept(&self, peer: usize, channel: u32) -> Result<Fd> {
        check_rank(peer, self.peers().len())?;
        self.health.wait(self.deadline(), |mailbox| mailbox.take_dial(peer, channel).ok_or(Some(peer)))
    }

    /// The other end of `peer`'s [`dial`](Self::dial), if it has come.
    pub fn try_accept(&self, peer: usize, channel: u32) -> Option<Fd> {
        self.health.mailbox().take_dial(peer, channel)
    }

    /// Says goodbye, without waiting for anyone. Only the first call counts.
    ///
    /// An aborted call may still be waiting for peers to let go of its buffers, so an aborted rank keeps
    /// its links, and hears of deaths, until it is dropped.
    pub fn leave(&self, how: Departure) {
        self.health.tell(Event::Goodbye(how));
        if how != Departure::Aborted {
            self.health.tell(Event::Close);
        }
    }

    fn post(&self, peer: usize, topic: Topic, Parcel { bytes, fd, object }: Parcel) -> Result<()> {
        self.health.check()?;
        if bytes.len() > MAX_MESSAGE - 16 {
            return Err(self.health.fail(error!(Internal, "a parcel of {} bytes is too long", bytes.len())));
        }
        let envelope =
            Envelope { message: Message::Parcel { topic, bytes, has_fd: fd.is_some() }, fd, object };
        self.health.tell(if peer == self.rank() {
            Event::Heard(peer, envelope)
        } else {
            Event::Post(peer, envelope)
        });
        Ok(())
    }

    fn collect(&self, peer: usize, topic: Topic, deadline: Instant) -> Result<Parcel> {
        self.health.wait(deadline, |mailbox| {
            mailbox.parcels.get_mut(&(peer, topic)).and_then(|queue| queue.pop_front()).ok_or(Some(peer))
        })
    }

    fn check_near(&self, peer: usize) -> Result<()> {
        let near = peer < self.peers().len() && self.group.is_near(peer);
        near.then_some(())
            .ok_or_else(|| error!(Internal, "rank {peer} is not on the host of rank {}", self.rank()))
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.patience
    }
}

impl Drop for Member {
    /// The process may go on to `_exit` or `exec`, where a goodbye that was only queued would pass for a death.
    fn drop(&mut self) {
        self.leave(Departure::Destroyed);
        if self.health.epoch.check().is_ok() && !self.service.is_this_thread() {
            let _ =
                self.all_sent.recv_timeout(if self.health.check().is_ok() { GOODBYE } else { HASTY_GOODBYE });
        }
    }
}

/// Held while the service proxy and its listeners take theirs, so that one is left to call the root with.
fn spare_descriptor() -> Option<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC).ok()
}

fn own_card(check_in: &CheckIn, config: &Config) -> Result<(Card, Listening)> {
    let process = check_in.service.process();
    let (host, listening) = match check_in.ticket.venue {
        Venue::Private => (0, Listening::default()),
        _ => (host_key(config, process)?, check_in.service.listen(config)?),
    };
    let addresses = listening.addresses.clone();
    Ok((Card { host, process, hostname: hostname(), pid: std::process::id(), addresses }, listening))
}

/// Runs `task`, which keeps the `deadline`, in the service proxy, and waits for it. Its error fails the rank.
fn run<T: Send + 'static>(
    service: &Service,
    health: &Arc<Health>,
    deadline: Instant,
    task: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let slot = Arc::new(Mutex::new(None));
    let (outcome, own) = (slot.clone(), health.clone());
    service.runtime().spawn(async move {
        let result = task.await;
        own.deliver(|_| *outcome.lock() = Some(result));
    });
    health.wait(deadline, |_| slot.lock().take().ok_or(None))?.map_err(|error| health.fail(error))
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    postcard::to_stdvec(value)
        .map_err(|cause| error!(Internal, "cannot encode a value for start-up: {cause}"))
}
