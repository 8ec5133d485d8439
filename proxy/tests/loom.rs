//! The gate's core under loom:
//! `RUSTFLAGS="--cfg loom" cargo test -p convoke-proxy --test loom`.
//!
//! The runtime is a cell that calls read and its teardown writes. Loom fails a model in which the two
//! are not ordered.
#![cfg(loom)]

#[path = "../src/word.rs"]
mod word;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::AtomicU64;
use loom::thread::{self, JoinHandle};
use word::{State, Word};

struct Process {
    gate: Word,
    runtime_is_up: UnsafeCell<bool>,
}

impl Process {
    fn new() -> Arc<Self> {
        Arc::new(Self { gate: Word(AtomicU64::new(0)), runtime_is_up: UnsafeCell::new(true) })
    }

    fn call(&self) {
        if self.gate.enter().is_ok() {
            // SAFETY: loom checks the access.
            assert!(self.runtime_is_up.with(|up| unsafe { *up }), "a call after the teardown");
            self.gate.leave();
        }
    }

    /// The barrier, on a thread that is itself inside `own_calls` calls. False if another ran it.
    fn barrier(&self, own_calls: u64) -> bool {
        if !self.gate.drain() {
            return false;
        }
        while self.gate.calls() > own_calls {
            thread::yield_now();
        }
        self.gate.close();
        true
    }

    fn tear_down(&self) {
        // SAFETY: loom checks the access.
        self.runtime_is_up.with_mut(|up| unsafe { *up = false });
    }
}

/// Three preemptions take seconds. `LOOM_MAX_PREEMPTIONS` asks for more.
fn model(scenario: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(scenario);
}

fn beside<R: 'static>(process: &Arc<Process>, work: fn(&Process) -> R) -> JoinHandle<R> {
    let process = process.clone();
    thread::spawn(move || work(&process))
}

#[test]
fn every_call_ends_before_the_teardown_or_is_refused() {
    model(|| {
        let process = Process::new();
        let callers = [beside(&process, Process::call), beside(&process, Process::call)];
        assert!(process.barrier(0));
        process.tear_down();
        callers.into_iter().for_each(|caller| caller.join().unwrap());
        assert_eq!((process.gate.enter(), process.gate.calls()), (Err(State::Closed), 0));
    });
}

#[test]
fn exit_from_inside_a_call_waits_for_the_other_calls() {
    model(|| {
        let process = Process::new();
        let caller = beside(&process, |process| (process.call(), process.call()));
        process.gate.enter().unwrap();
        assert!(process.barrier(1));
        process.tear_down();
        caller.join().unwrap();
    });
}

#[test]
fn of_two_exits_one_runs_the_barrier_and_the_other_sees_its_end() {
    fn exit(process: &Process) -> bool {
        let first = process.barrier(0);
        // Where the real one waits, this one looks once: loom covers the case in which it is in time.
        if !first && process.gate.state() == State::Closed {
            process.tear_down();
        }
        first
    }
    model(|| {
        let process = Process::new();
        let (caller, other) = (beside(&process, Process::call), beside(&process, exit));
        assert_ne!(exit(&process), other.join().unwrap());
        caller.join().unwrap();
    });
}

#[test]
fn a_forked_child_refuses_calls_and_waits_for_none() {
    model(|| {
        let process = Process::new();
        process.gate.enter().unwrap();
        process.gate.restart(State::Forked, 0);
        assert_eq!(process.gate.enter(), Err(State::Forked));
        assert!(process.barrier(0));
    });
}

/// Shows that these models can fail.
#[test]
#[should_panic(expected = "Causality violation")]
fn closing_the_gate_without_waiting_is_a_race() {
    model(|| {
        let process = Process::new();
        let caller = beside(&process, Process::call);
        thread::yield_now();
        process.gate.drain();
        process.tear_down();
        caller.join().unwrap();
    });
}
