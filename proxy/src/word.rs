//! The gate's core: one atomic word with the process's state and the number of calls in flight.
//!
//! With both in one word, a call is either counted before the gate closes or refused after it. This
//! file touches nothing else, and tests/loom.rs compiles it against loom's atomics.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::AtomicU64;

/// Where the process is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// Calls are let in.
    Running = 0,
    /// This is the child of a process that had loaded a driver.
    Forked = 1,
    /// The process is exiting, and the barrier waits for the calls that were let in.
    Draining = 2,
    /// The barrier has ended.
    Closed = 3,
}

/// The state is in the two low bits, the count above them. Zero is running and idle.
pub(crate) struct Word(pub(crate) AtomicU64);

const STATE: u64 = 0b11;
const CALL: u64 = STATE + 1;

impl Word {
    /// Counts a call, or returns the state that forbids it.
    ///
    /// A refused call leaves the word alone, so a thread that keeps trying cannot starve the barrier.
    #[inline]
    pub(crate) fn enter(&self) -> Result<(), State> {
        let admit = |word| (state_of(word) == State::Running).then_some(word + CALL);
        // Acquire pairs with nothing: it keeps the call's own accesses after the count.
        self.0.fetch_update(Acquire, Relaxed, admit).map(drop).map_err(state_of)
    }

    /// Ends a call that [`enter`](Self::enter) let in.
    #[inline]
    pub(crate) fn leave(&self) {
        // Release pairs with `calls`: all that the call did comes before the runtime's teardown.
        self.0.fetch_sub(CALL, Release);
    }

    /// Lets no more calls in. True for the one caller that is to run the barrier.
    pub(crate) fn drain(&self) -> bool {
        let close = |word| match state_of(word) {
            State::Running | State::Forked => Some(word & !STATE | State::Draining as u64),
            State::Draining | State::Closed => None,
        };
        // Relaxed: the word's own order of modification decides which calls came first.
        self.0.fetch_update(Relaxed, Relaxed, close).is_ok()
    }

    /// Marks the end of the barrier.
    pub(crate) fn close(&self) {
        // Release pairs with `state`, for a second thread that exits at the same time.
        self.0.fetch_or(State::Closed as u64, Release);
    }

    /// Forgets the calls of threads that a fork left behind. Only for the child's single thread.
    pub(crate) fn restart(&self, state: State, calls: u64) {
        self.0.store(calls * CALL + state as u64, Relaxed);
    }

    pub(crate) fn calls(&self) -> u64 {
        // Acquire pairs with `leave`.
        self.0.load(Acquire) / CALL
    }

    pub(crate) fn state(&self) -> State {
        // Acquire pairs with `close`.
        state_of(self.0.load(Acquire))
    }
}

#[inline]
fn state_of(word: u64) -> State {
    [State::Running, State::Forked, State::Draining, State::Closed][(word & STATE) as usize]
}
