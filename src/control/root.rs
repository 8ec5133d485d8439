//! The root: holds each rank's claim until the roster has an answer, and goes away once all have theirs.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::address::hostname;
use super::handshake::random;
use super::id::Ticket;
use super::listen::Listener;
use super::roster::{Answer, Claim, Roster};
use super::service::{Behind, Door, Listening, Reprieve, Service, descriptor_share};
use super::socket::Socket;
use crate::error::{Error, Result, error};

/// The longest claim: a card, or the text of an error.
const MAX_CLAIM: usize = 64 << 10;

/// How long an outcome is kept for ranks that have not asked for it.
const LINGER: Duration = Duration::from_secs(600);

/// How long a rank's host may be silent while its claim is held.
const SILENCE: Duration = Duration::from_secs(20);

pub(super) struct Root {
    process: u64,
    roster: Mutex<Roster>,
    /// Rung when the roster is settled, and when it is done.
    changed: Notify,
    /// One for each connection that may be held. Other ranks are told to ask again.
    holds: Semaphore,
}

impl Root {
    /// Opens the root of `ticket`. At a fixed address it has `listeners` of its own, and elsewhere it keeps the
    /// process's open.
    pub fn open(
        service: &Arc<Service>,
        ticket: &Ticket,
        listeners: Vec<Listener>,
        listening: Listening,
    ) -> Result<Arc<Self>> {
        let session = random().map_err(|cause| Error::system("draw a random number", cause))?;
        let root = Arc::new(Self {
            process: service.process(),
            roster: Mutex::new(Roster::new(session, !listeners.is_empty())),
            changed: Notify::new(),
            holds: Semaphore::new(descriptor_share(4)),
        });
        let Ticket { secret, signpost, .. } = *ticket;
        service.open_door(secret.door(None), Door { secret, behind: Behind::Root(root.clone()) });
        signpost.inspect(|&secret| {
            service.open_door(secret.door(None), Door { secret, behind: Behind::Signpost })
        });
        let run = root.clone().run(service.clone(), ticket.clone(), listeners, service.reprieve());
        service.runtime().spawn(async move {
            run.await;
            drop(listening);
        });
        Ok(root)
    }

    async fn run(
        self: Arc<Self>,
        service: Arc<Service>,
        Ticket { secret, signpost, .. }: Ticket,
        listeners: Vec<Listener>,
        mut reprieve: Reprieve,
    ) {
        let mut serving: JoinSet<()> = listeners.into_iter().map(|it| it.serve(service.clone())).collect();
        tokio::select! {
            () = self.until(|roster| roster.is_settled().then_some(())) => {}
            () = reprieve.stopping() => self.update(|roster| {
                roster.fail(error!(Remote, "{}, where the ranks meet, has exited", self.here(roster)));
            }),
        }
        let _ = timeout(LINGER, self.until(|roster| roster.is_done().then_some(()))).await;
        signpost.inspect(|signpost| service.close_door(signpost.door(None), |_| true));
        service
            .close_door(secret.door(None), |it| matches!(it, Behind::Root(root) if Arc::ptr_eq(root, &self)));
        serving.shutdown().await;
    }

    /// Serves one claim from another process.
    pub async fn attend(self: Arc<Self>, socket: Socket, _reprieve: Reprieve) -> io::Result<()> {
        socket.keep_alive(SILENCE);
        let claim: Claim = socket.receive(MAX_CLAIM).await?;
        // Rank 0 has found itself behind a forwarded port. Its seat must not hang on that connection.
        if claim.card.as_ref().is_ok_and(|card| card.process == self.process) {
            return socket.send(&Answer::Retry).await;
        }
        let hold = self.holds.try_acquire();
        let answer = tokio::select! {
            biased;
            answer = self.ask(&claim) => answer,
            () = async {}, if hold.is_err() => Answer::Retry,
            _ = socket.receive::<()>(0) => {
                let who = claim.card.as_ref().map(|card| format!(" ({card})")).unwrap_or_default();
                let error = error!(Remote, "rank {}{who} died while ranks were joining", claim.rank);
                self.update(|roster| {
                    roster.fail(error);
                    roster.answer(&claim)
                });
                return Ok(());
            }
        };
        socket.send(&answer).await
    }

    /// Enters `claim`, and waits for the answer, which comes by the claim's deadline.
    pub async fn ask(&self, claim: &Claim) -> Answer {
        self.update(|roster| roster.enter(claim));
        let answer = || self.until(|roster| roster.answer(claim));
        if !claim.patience.is_zero() {
            tokio::select! {
                biased;
                answer = answer() => return answer,
                () = sleep(claim.patience) => {}
            }
        }
        self.update(Roster::expire);
        answer().await
    }

    /// Gives all ranks `error`, unless they have an answer already.
    pub fn fail(&self, error: Error) {
        self.update(|roster| roster.fail(error));
    }

    /// This process cannot accept a connection, which may be a rank's.
    pub fn starve(&self, cause: &Error) {
        self.update(|roster| {
            if roster.is_begun() {
                roster.fail(Error::new(
                    cause.kind(),
                    format!("{}, where the ranks meet, {cause}", self.here(roster)),
                ));
            }
        });
    }

    /// Names this process, by one of its ranks if it has any.
    fn here(&self, roster: &Roster) -> String {
        let process = format!("process {} on {}", std::process::id(), hostname());
        roster.rank_in(self.process).map_or(process.clone(), |rank| format!("rank {rank} ({process})"))
    }

    async fn until<T>(&self, ready: impl Fn(&mut Roster) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            match self.update(&ready) {
                Some(value) => return value,
                None => changed.await,
            }
        }
    }

    fn update<T>(&self, change: impl FnOnce(&mut Roster) -> T) -> T {
        let mut roster = self.roster.lock();
        let before = (roster.is_settled(), roster.is_done());
        let value = change(&mut roster);
        if before != (roster.is_settled(), roster.is_done()) {
            self.changed.notify_waiters();
        }
        value
    }
}
