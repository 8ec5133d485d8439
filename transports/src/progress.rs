//! The progress proxy: one thread per process for the work that no caller's thread is there to do.
//!
//! It calls no GPU driver and touches no memory that one owns.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use convoke_proxy::{PerProcess, Stop};
use parking_lot::Mutex;

use crate::Backoff;

/// The longest sleep while any work waits. It keeps an idle process under 1% of a core.
const LONGEST_SLEEP: Duration = Duration::from_millis(10);
/// For so long after a wake-up or any traffic, sleeps are no longer than a nap. A kernel posts without telling anyone,
/// and may do so well after its launch has woken the proxy.
const ALERT: Duration = Duration::from_millis(100);
const NAP: Duration = Duration::from_micros(30);
/// How long work whose owner has gone may take to flush what its rank had finished sending.
const LINGER: Duration = Duration::from_millis(500);

static PROXY: PerProcess<Arc<Inbox>> = PerProcess::new();

/// Work that advances when it is polled.
pub trait Progress: Send + Sync {
    /// Does what can be done now, without blocking.
    fn advance(&self) -> Pace;

    /// Whether peers lose nothing if this work is dropped.
    fn is_flushed(&self) -> bool {
        true
    }
}

/// What a poll found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pace {
    /// Nothing to do until [`Driven::wake`].
    Idle,
    /// Nothing to do just now.
    Waiting,
    /// Something moved.
    Moved,
}

/// Cuts the proxy's sleep short, if there is one. It allocates nothing, and waits for no work.
pub fn wake() {
    if let Ok(inbox) = PROXY.get_or_try_init(|| Err(())) {
        inbox.wake();
    }
}

/// Keeps the proxy polling some work. When dropped, the work is flushed briefly and let go.
pub struct Driven {
    inbox: Arc<Inbox>,
    owner: Option<Arc<()>>,
}

impl Driven {
    /// Hands `work` to the proxy, starting it if need be.
    pub fn new(work: Arc<dyn Progress>) -> io::Result<Self> {
        let (inbox, owner) = (Arc::clone(&*PROXY.get_or_try_init(start)?), Arc::new(()));
        inbox.jobs.lock().push(Job { work, owner: Arc::downgrade(&owner), orphaned: None });
        inbox.wake();
        Ok(Self { inbox, owner: Some(owner) })
    }

    /// Says that there is, or soon will be, something to do.
    pub fn wake(&self) {
        self.inbox.wake();
    }
}

impl Drop for Driven {
    fn drop(&mut self) {
        self.owner = None;
        self.wake();
    }
}

#[derive(Default)]
struct Inbox {
    jobs: Mutex<Vec<Job>>,
    thread: OnceLock<Thread>,
    woken: AtomicBool,
}

impl Inbox {
    fn wake(&self) {
        // SeqCst, with the fence: pairs with the fence in `run`. Either the proxy's first look at
        // `woken` sees this, or this sees the thread.
        self.woken.store(true, SeqCst);
        fence(SeqCst);
        if let Some(thread) = self.thread.get() {
            thread.unpark();
        }
    }
}

struct Job {
    work: Arc<dyn Progress>,
    owner: Weak<()>,
    orphaned: Option<Instant>,
}

impl Job {
    fn is_wanted(&mut self, stopping: bool) -> bool {
        if !stopping && self.owner.strong_count() > 0 {
            return true;
        }
        !self.work.is_flushed() && self.orphaned.get_or_insert_with(Instant::now).elapsed() < LINGER
    }
}

fn start() -> io::Result<Arc<Inbox>> {
    let inbox = Arc::new(Inbox::default());
    let (to_wake, to_run) = (inbox.clone(), inbox.clone());
    convoke_proxy::spawn("convoke-progress", move || to_wake.wake(), move |stop| run(&to_run, stop))?;
    Ok(inbox)
}

fn run(inbox: &Inbox, stop: &Stop) {
    inbox.thread.get_or_init(thread::current);
    fence(SeqCst);
    let (mut jobs, mut backoff, mut waited) = (Vec::new(), Backoff::default(), Duration::ZERO);
    loop {
        if inbox.woken.swap(false, SeqCst) {
            jobs.append(&mut inbox.jobs.lock());
            backoff = Backoff::default();
        }
        let stopping = stop.requested();
        jobs.retain_mut(|job| job.is_wanted(stopping));
        match jobs.iter().map(|job| job.work.advance()).max() {
            None if stopping => return,
            None | Some(Pace::Idle) => thread::park(),
            Some(Pace::Waiting) if backoff.spin() => {}
            Some(Pace::Waiting) => waited = backoff.rest(if waited < ALERT { NAP } else { LONGEST_SLEEP }),
            Some(Pace::Moved) => backoff = Backoff::default(),
        }
    }
}
