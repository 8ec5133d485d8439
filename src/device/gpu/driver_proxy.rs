//! The driver proxy: the one thread that releases GPU objects.
//!
//! A free waits for every kernel on its GPU, and may block other threads' launches meanwhile. If one of
//! those kernels waits for such a launch, nothing moves again. So the proxy frees only while no kernel
//! of ours runs anywhere in the process, and holds launches off until it is done. With nothing to free
//! it sleeps. At a shutdown it frees what is left; at exit it leaves everything to the runtime.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use convoke_proxy::{Epoch, Stop};
use parking_lot::{Condvar, Mutex};

use super::Runtime;
use super::activity::{self, Tally};
use super::context::Context;
use super::table::Outcome;
use crate::error::{Error, Result};

/// The pauses between looks at busy kernels double from the first of these to the second.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// How long a shutdown waits for kernels to end, which is less than it waits for us.
const LAST_CHANCE: Duration = Duration::from_secs(3);

/// Reached only through an open GPU. A forked child cannot open one, and `defer` turns away those that
/// it inherited, so the child never meets this lock.
static STATE: Mutex<State> =
    Mutex::new(State { garbage: Vec::new(), pending: 0, tallies: Vec::new(), running: false, woken: false });
static WOKEN: Condvar = Condvar::new();
static RELEASED: Condvar = Condvar::new();

struct State {
    garbage: Vec<Garbage>,
    /// The garbage above, and that which is being released.
    pending: usize,
    tallies: Vec<Arc<Tally>>,
    running: bool,
    woken: bool,
}

struct Garbage {
    context: Context,
    turn: Turn,
    release: Box<dyn FnOnce(&Runtime) -> Outcome + Send>,
}

/// The order within a batch. A block counts itself as finished a moment before it is, and only a free
/// is sure to wait for that moment.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Turn {
    Fence,
    Free,
    Rest,
}

/// What a pass leaves to do.
#[derive(PartialEq, Eq)]
enum Next {
    /// Nothing, until somebody wakes the proxy.
    Sleep,
    /// Another pass, once kernels may have ended.
    Poll,
}

/// Starts the proxy, unless it runs.
pub(super) fn start() -> Result<()> {
    let mut state = STATE.lock();
    if !state.running {
        convoke_proxy::spawn("convoke-driver", nudge, run)
            .map_err(|cause| Error::system("start the driver proxy", cause))?;
        state.running = true;
    }
    Ok(())
}

/// Has the proxy call `release`, with the context's device current and in relaxed capture mode.
pub(super) fn defer(
    context: &Context,
    turn: Turn,
    release: impl FnOnce(&Runtime) -> Outcome + Send + 'static,
) {
    if context.epoch.is_inherited() || is_exiting() {
        return;
    }
    let mut state = STATE.lock();
    state.garbage.push(Garbage { context: context.clone(), turn, release: Box::new(release) });
    state.pending += 1;
    drop(state);
    wake();
}

/// Has the proxy free nothing while the kernels of `tally` may run.
pub(super) fn watch(tally: Arc<Tally>) {
    STATE.lock().tallies.push(tally);
}

/// Asks for a pass.
pub(super) fn wake() {
    if !is_exiting() {
        nudge();
        // Only after a shutdown is there no proxy. If none can be had, the work waits for the next one.
        let _ = start();
    }
}

/// Waits, for no longer than `patience`, until all garbage is released. False if there was none.
pub(super) fn catch_up(patience: Duration) -> bool {
    nudge();
    let mut state = STATE.lock();
    let had_garbage = state.pending > 0;
    RELEASED.wait_while_for(&mut state, |state| state.pending > 0, patience);
    had_garbage
}

fn nudge() {
    STATE.lock().woken = true;
    WOKEN.notify_one();
}

fn run(stop: &Stop) {
    let mut pause = SHORTEST_PAUSE;
    let mut deadline = None;
    while !is_exiting() {
        let next = pass();
        let mut state = STATE.lock();
        if mem::take(&mut state.woken) {
            pause = SHORTEST_PAUSE;
        } else if stop.requested()
            && (next == Next::Sleep || *deadline.get_or_insert(Instant::now() + LAST_CHANCE) < Instant::now())
        {
            state.running = false;
            return;
        } else if next == Next::Sleep {
            WOKEN.wait_while(&mut state, |state| !state.woken);
        } else {
            WOKEN.wait_for(&mut state, pause);
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }
}

/// Closes the tallies that are done, and releases the garbage if no kernel is in the way.
fn pass() -> Next {
    let mut next = Next::Sleep;
    for tally in tallies().iter().filter(|tally| tally.is_retiring()) {
        if tally.poll() {
            tally.close();
            STATE.lock().tallies.retain(|other| !Arc::ptr_eq(other, tally));
        } else {
            next = Next::Poll;
        }
    }

    let watched = tallies();
    if STATE.lock().garbage.is_empty() || watched.iter().any(|tally| tally.is_captured()) {
        return next;
    }
    // Counters are read before the hold: a read that queued behind a kernel must not stop its peer.
    if !watched.iter().all(|tally| tally.poll()) {
        return Next::Poll;
    }
    let Some(hold) = activity::hold_launches(tallies) else { return Next::Poll };
    let mut batch = mem::take(&mut STATE.lock().garbage);
    batch.sort_by_key(|garbage| garbage.turn);
    let count = batch.len();
    let failures: Vec<_> =
        batch.into_iter().filter_map(|item| item.context.relaxed(item.release).err()).collect();
    drop(hold);

    STATE.lock().pending -= count;
    RELEASED.notify_all();
    for failure in failures.iter().filter(|_| !is_exiting()) {
        tracing::debug!("cannot release a GPU object: {failure}");
    }
    next
}

/// A copy of the list, since dropping the last reference to a tally defers a free, which takes the lock.
fn tallies() -> Vec<Arc<Tally>> {
    STATE.lock().tallies.clone()
}

fn is_exiting() -> bool {
    Epoch::now().check() == Err(convoke_proxy::Refused::Exiting)
}
