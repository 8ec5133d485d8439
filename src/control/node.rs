//! A rank's task in the service proxy: joins its links, its mailbox and its judge.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, sleep_until};

use super::dial::Miss;
use super::group::Group;
use super::handshake::Purpose;
use super::health::Health;
use super::judge::{Action, Judge, Need};
use super::link::{self, Link};
use super::mailbox::{Mailbox, Parcel};
use super::message::{Departure, Envelope, Fate, Message, News};
use super::policy::Policy;
use super::service::{Behind, Door, Listening, Reprieve, Service};
use super::socket::Socket;
use crate::config::Config;
use crate::error::{Error, Result};

/// How long a rank that has left goes on trying to tell neighbours that are late or stopped.
const LINGER: Duration = Duration::from_secs(5);

pub(super) type Events = UnboundedSender<Event>;

pub(super) enum Event {
    // From the rank.
    /// Send this to a neighbour.
    Post(usize, Envelope),
    /// Tell everyone of this failure.
    Failed(Error),
    /// A data connection to this peer has ended, for this reason.
    Severed(usize, String, Need),
    /// A start-up wait has reached its deadline.
    Overdue,
    /// A caller's own deadline, of this length, has passed.
    Expired(Duration),
    Policy(Policy),
    /// A thread begins, or else ends, a wait for a send or a receive with this peer, or with any.
    Waiter(Option<usize>, bool),
    /// Tell everyone that this rank has left.
    Goodbye(Departure),
    /// End the links, after the goodbye.
    Close,

    // From links.
    Linked(usize),
    Heard(usize, Envelope),
    /// The link has ended, which is the peer's fate unless it said goodbye.
    Unlinked(usize, Fate),

    // From listeners.
    Admitted(usize, Purpose, Socket),
    /// A call could not be accepted.
    Starved(Error),
}

pub(super) struct Node {
    service: Arc<Service>,
    group: Arc<Group>,
    health: Arc<Health>,
    judge: Judge,
    neighbours: BTreeMap<usize, Neighbour>,
    links: JoinSet<()>,
    searches: JoinSet<()>,
    _listening: Listening,
}

struct Neighbour {
    outbox: Option<UnboundedSender<Envelope>>,
    admit: Option<oneshot::Sender<Socket>>,
    task: AbortHandle,
}

impl Node {
    /// Opens the rank's door, and starts to link it to its neighbours. The channel that it returns carries
    /// nothing, and is cut once the links have been closed and all that they had to say has left the process.
    pub fn start(
        service: &Arc<Service>,
        group: &Arc<Group>,
        health: &Arc<Health>,
        config: &Config,
        listening: Listening,
    ) -> Result<Receiver<()>> {
        let (events, inbox) = health.claim_events()?;
        health.group.get_or_init(|| group.clone());
        health.mailbox().unlinked = group.neighbours.iter().copied().collect();
        let mut node = Self {
            service: service.clone(),
            group: group.clone(),
            health: health.clone(),
            judge: Judge::new(group.clone(), config.timeout),
            neighbours: BTreeMap::new(),
            links: JoinSet::new(),
            searches: JoinSet::new(),
            _listening: listening,
        };
        let door = Door { secret: group.secret, behind: Behind::Node(events.clone()) };
        service.open_door(group.secret.door(Some(group.rank)), door);
        let (unsent, all_sent) = crossbeam_channel::bounded(0);
        group.neighbours.iter().for_each(|&peer| node.link(peer, link::silence(config), unsent.clone()));
        service.runtime().spawn(node.run(events, inbox, service.reprieve()));
        Ok(all_sent)
    }

    fn link(&mut self, peer: usize, silence: Duration, unsent: Sender<()>) {
        let (service, group, health) = (self.service.clone(), self.group.clone(), self.health.clone());
        let ((outbox, queued), (admit, admitted)) = (unbounded_channel(), oneshot::channel());
        let link = Link { service, group, health, peer, silence };
        let task = self.links.spawn_on(link.run(queued, admitted, unsent), self.service.runtime());
        self.neighbours.insert(peer, Neighbour { outbox: Some(outbox), admit: Some(admit), task });
    }

    async fn run(mut self, events: Events, mut inbox: UnboundedReceiver<Event>, mut reprieve: Reprieve) {
        let mut period = self.judge.period();
        let mut tick = std::pin::pin!(sleep_until(self.service.next_tick(period)));
        let mut stopping = false;
        loop {
            tokio::select! {
                biased;
                // The end of the process takes its turn in the queue, behind the rank's last words.
                () = reprieve.stopping(), if !stopping => {
                    stopping = true;
                    let _ = events.send(Event::Close);
                }
                () = &mut tick => {
                    self.tick();
                    tick.as_mut().reset(self.service.next_tick(period));
                }
                event = inbox.recv() => match event {
                    Some(Event::Close) | None => break,
                    Some(event) => self.handle(event),
                },
            }
            self.act();
            if period != self.judge.period() {
                period = self.judge.period();
                tick.as_mut().reset(self.service.next_tick(period));
            }
        }
        self.judge.leave(Departure::Exited);
        self.act();
        self.close(&mut inbox).await;
        let door = self.group.secret.door(Some(self.group.rank));
        self.service
            .close_door(door, |it| matches!(it, Behind::Node(theirs) if theirs.same_channel(&events)));
    }

    fn tick(&mut self) {
        // This turns a kernel's fault into the failure, if no caller has done so.
        let _ = self.health.check();
        let starting = self.health.mailbox().awaited.clone();
        self.judge.tick(now(), self.health.status().waits(), starting, self.health.last_call());
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Post(peer, envelope) => self.send(peer, envelope),
            Event::Failed(error) => self.judge.fail(error),
            Event::Severed(peer, cause, need) => self.judge.severed(now(), peer, cause, need),
            Event::Overdue => self.judge.overdue(),
            Event::Expired(timeout) => self.judge.expire(now(), timeout),
            Event::Policy(policy) => self.judge.set_policy(policy),
            Event::Waiter(peer, begins) => self.judge.note_waiter(peer, begins),
            Event::Goodbye(how) => self.judge.leave(how),
            Event::Close => {}
            Event::Linked(peer) => _ = self.health.deliver(|mailbox| mailbox.unlinked.remove(&peer)),
            Event::Heard(peer, Envelope { message: Message::News(news), .. }) => {
                self.judge.hear(now(), peer, news)
            }
            Event::Heard(peer, Envelope { message: Message::Parcel { topic, bytes, .. }, fd, object }) => {
                let parcel = Parcel { bytes, fd, object };
                self.health
                    .deliver(|mailbox| mailbox.parcels.entry((peer, topic)).or_default().push_back(parcel));
            }
            Event::Unlinked(peer, fate) => {
                self.unlink(peer);
                self.judge.hear(now(), peer, News::Gone(vec![(peer, fate)]));
            }
            Event::Admitted(peer, Purpose::Data(channel), socket) => {
                self.health.deliver(|mailbox| mailbox.put_dial(peer, channel, socket.into_fd()));
            }
            Event::Admitted(peer, _, socket) => self.admit(peer, socket),
            Event::Starved(error) => {
                if self.health.mailbox().is_starting() {
                    self.health.fail(error);
                }
            }
        }
    }

    fn act(&mut self) {
        while let Some(action) = self.judge.next_action() {
            match action {
                Action::Send(peer, news) => self.send(peer, news.into()),
                Action::Fail(error) => _ = self.health.settle(error, None),
                Action::Abandon => self.health.abandon(),
                Action::Drained(peer, error) => self.health.deliver(|mailbox| {
                    mailbox.unlinked.remove(&peer);
                    mailbox.gone.insert(peer, error);
                }),
                Action::Record(peer, fate) => _ = self.health.mailbox().fates.insert(peer, fate),
                Action::Search(peer) => self.search(peer),
                Action::Warn(text) => tracing::warn!("{text}"),
            }
        }
    }

    fn send(&self, peer: usize, envelope: Envelope) {
        if let Some(outbox) = self.neighbours.get(&peer).and_then(|neighbour| neighbour.outbox.as_ref()) {
            // If the link has just ended, the event that says so is in the queue.
            let _ = outbox.send(envelope);
        }
    }

    /// Knocks at the door of a rank that is no neighbour, and tells the judge if that door is gone.
    fn search(&mut self, peer: usize) {
        let (target, health) = (self.group.target(peer, Purpose::Link), self.health.clone());
        while self.searches.try_join_next().is_some() {}
        self.searches.spawn(async move {
            let mut outcome = target.knock().await;
            if let Err(Miss::Silent(_)) = outcome {
                // It may have been a passing break in the network.
                outcome = target.knock().await;
            }
            let cause = match outcome {
                Err(Miss::Refused(why) | Miss::Silent(why)) => {
                    format!("it has ended, or is out of reach: {why}")
                }
                Err(Miss::Unknown) => "it has left the communicator".into(),
                _ => return,
            };
            health.tell(Event::Severed(peer, cause, Need::Unknown));
        });
    }

    fn admit(&mut self, peer: usize, socket: Socket) {
        if let Some(admit) = self.neighbours.get_mut(&peer).and_then(|neighbour| neighbour.admit.take()) {
            let _ = admit.send(socket);
        }
    }

    fn unlink(&mut self, peer: usize) {
        if let Some(neighbour) = self.neighbours.remove(&peer) {
            neighbour.task.abort();
        }
    }

    /// Lets every link send what is queued, even one that is not up yet.
    async fn close(&mut self, inbox: &mut UnboundedReceiver<Event>) {
        // What nobody collected is dropped outside the lock.
        let uncollected: Mailbox = std::mem::take(&mut self.health.mailbox());
        drop(uncollected);
        self.neighbours.values_mut().for_each(|neighbour| neighbour.outbox = None);
        let mut deadline = std::pin::pin!(sleep(LINGER));
        while !self.links.is_empty() {
            tokio::select! {
                _ = self.links.join_next() => {}
                Some(event) = inbox.recv() => match event {
                    Event::Admitted(peer, Purpose::Link, socket) => self.admit(peer, socket),
                    Event::Unlinked(peer, _) => self.unlink(peer),
                    _ => {}
                },
                () = &mut deadline => return,
            }
        }
    }
}

fn now() -> std::time::Instant {
    Instant::now().into_std()
}
