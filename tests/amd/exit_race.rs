//! Exits while other threads use the real HIP runtime, whose teardown crashes any call in flight.
//!
//! `STRESS_RUNS` sets how many exits each test tries.

use std::env;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::fake_driver::FakeDriver;
use crate::support::{Ended, Process, report, tools};

/// A control stops at its first crash, which comes far sooner.
const MOST_CONTROL_RUNS: u64 = 200;
/// The span, in microseconds, over which warm exits are spread.
const WARM_SPAN: u64 = 40_000;

#[derive(Clone, Copy, PartialEq)]
enum Guard {
    /// The threads call HIP themselves.
    None,
    /// They call convoke, with its barrier taken out.
    Disabled,
    Barrier,
}

struct Race {
    driver: FakeDriver,
    folder: TempDir,
}

impl Race {
    fn new() -> Option<Self> {
        let race = Self { driver: FakeDriver::new()?, folder: tempfile::tempdir().unwrap() };
        let mut compiler = tools::program("cc")?;
        compiler
            .args(["-O1", "-Wall", "-Werror", "-pthread"])
            .arg(tools::project_dir().join("tests/amd/exit_race.c"));
        Process::run(compiler.arg("-ldl").arg("-o").arg(race.program())).success();
        Some(race)
    }

    /// One exit, somewhere in the `span` microseconds after `moment`. Runs differ in where, and in which
    /// library is loaded first.
    fn run(&self, guard: Guard, moment: &str, span: u64, run: u64) -> Ended {
        let mut libraries = vec![self.driver.hip.clone()];
        if guard != Guard::None {
            libraries.insert(run as usize % 2, tools::library());
        }
        // Steps of the golden ratio cover the span evenly, however few there are.
        let delay = span * (run * 618 % 1000) / 1000;
        let mut command = Command::new(self.program());
        self.driver.prepare(&mut command).arg(moment).arg(delay.to_string()).args(libraries);
        Process::run(command.envs((guard == Guard::Disabled).then_some(("CONVOKE_TEST_NO_BARRIER", "1"))))
    }

    /// How many microseconds the first `ncclCommInitAll` of a process takes.
    fn first_init(&self) -> u64 {
        let output = self.run(Guard::Barrier, "warm", 0, 0).success();
        let after = output.split_once("the moment came after ").unwrap().1;
        after.split(' ').next().unwrap().parse().unwrap()
    }

    fn expect_clean_exits(&self, moment: &str, span: u64) {
        let runs = env::var("STRESS_RUNS").map_or(12, |runs| runs.parse().unwrap());
        let ends = (0..runs).map(|run| self.run(Guard::Barrier, moment, span, run));
        let failures: Vec<_> = ends.filter(|ended| !ended.status.success()).collect();
        report(format_args!("{} of {runs} exits crashed or hung", failures.len()));
        assert!(failures.is_empty(), "{}", failures[0]);
    }

    fn expect_a_crash(&self, guard: Guard, moment: &str, span: u64) {
        let crashes = |&run: &u64| self.run(guard, moment, span, run).status.signal().is_some();
        let run = (0..MOST_CONTROL_RUNS).find(crashes).expect("the race never showed");
        report(format_args!("exit {} crashed or hung", run + 1));
    }

    fn program(&self) -> PathBuf {
        self.folder.path().join("exit_race")
    }
}

#[test]
fn unguarded_calls_crash_an_exit() {
    let Some(race) = Race::new() else { return };
    race.expect_a_crash(Guard::None, "warm", WARM_SPAN);
}

#[test]
fn an_exit_among_inits_and_destroys_is_clean() {
    let Some(race) = Race::new() else { return };
    race.expect_clean_exits("warm", WARM_SPAN);
}

#[test]
fn an_exit_among_inits_and_destroys_crashes_without_the_barrier() {
    let Some(race) = Race::new() else { return };
    race.expect_a_crash(Guard::Disabled, "warm", WARM_SPAN);
}

#[test]
fn an_exit_during_the_first_init_is_clean() {
    let Some(race) = Race::new() else { return };
    race.expect_clean_exits("cold", race.first_init());
}

#[test]
fn an_exit_during_the_first_init_crashes_without_the_barrier() {
    let Some(race) = Race::new() else { return };
    race.expect_a_crash(Guard::Disabled, "cold", race.first_init());
}
