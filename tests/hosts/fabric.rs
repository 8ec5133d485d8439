//! What only the fabric has: the demands of hardware providers, and the choice between it and TCP.

use std::process::Command;

use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use tempfile::TempDir;

use crate::hosts::{Network, libfabric, on_hosts};
use crate::job::{Job, after};
use crate::rank::LARGE;
use crate::support::{Process, tools};

const RXM: Network = Network::Fabric("tcp;ofi_rxm");

#[test]
fn every_call_is_right_under_the_demands_of_hardware() {
    on_hosts(3, RXM, &[], |hosts| {
        let strict = Strict::build();
        for output in Job::start_with(hosts, "1 2g 3", "everything", |_, rank| strict.apply(rank)).success() {
            RXM.assert_used(&output);
            assert!(
                after("the strict fabric sent ", &output).parse::<usize>().unwrap() > 4 * LARGE,
                "{output}"
            );
        }
    });
}

#[test]
fn a_low_limit_on_locked_memory_is_named_on_every_rank() {
    on_hosts(2, RXM, &[], |hosts| {
        let strict = Strict::build();
        setrlimit(Resource::Memlock, Rlimit { current: Some(64 << 10), maximum: Some(64 << 10) }).unwrap();
        let job = Job::start_with(hosts, "1 2", "sum 8", |rank, command| {
            strict.apply(command.envs((rank == 1).then_some(("STRICT_FABRIC_LOCKS", "1"))));
        });
        for rank in job.wait() {
            assert!(after("error: ", &rank.output).contains("locked memory (ulimit -l) is 64 KiB"), "{rank}");
        }
    });
}

#[test]
fn an_error_completion_fails_every_rank() {
    on_hosts(3, RXM, &[], |hosts| {
        let strict = Strict::build();
        let job = Job::start_with(hosts, "1 2g 3", "sum-for-ever 40000", |rank, command| {
            strict.apply(command.envs((rank == 1).then_some(("STRICT_FABRIC_FAILS", "1"))));
        });
        for rank in job.wait() {
            RXM.assert_used(&rank.output);
            assert!(after("error: ", &rank.output).contains("Input/output error"), "{rank}");
        }
    });
}

#[test]
fn a_provider_that_cannot_carry_a_slot_or_does_not_open_is_passed_over() {
    on_hosts(2, RXM, &[], |hosts| {
        let strict = Strict::build();
        for trouble in ["STRICT_FABRIC_SHORT", "STRICT_FABRIC_SHUT"] {
            let job = Job::start_with(hosts, "1 2", "sum 8", |_, rank| strict.apply(rank.env(trouble, "1")));
            job.success().iter().for_each(|output| Network::Tcp.assert_used(output));
        }
    });
}

#[test]
fn loading_libfabric_leaves_the_signals_as_they_were() {
    use std::os::unix::process::ExitStatusExt;

    on_hosts(2, RXM, &[], |hosts| {
        let mut job = Job::start(hosts, "1 2", "sum-for-ever 8");
        job.wait_for_output("under way");
        job.ranks[0].signal(Signal::TERM);
        let ended = job.wait().remove(0);
        RXM.assert_used(&ended.output);
        assert_eq!(ended.status.signal(), Some(Signal::TERM.as_raw()), "{ended}");
    });
}

/// A folder with `strict_fabric.c` under libfabric's name.
struct Strict(TempDir);

impl Strict {
    fn build() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut compiler = tools::program("cc").unwrap();
        compiler.args(["-shared", "-fPIC", "-g", "-Wall", "-Werror", "-Wl,-Bsymbolic"]);
        compiler.arg(format!("-DREAL={:?}", libfabric().unwrap()));
        compiler.arg(tools::project_dir().join("tests/hosts/strict_fabric.c"));
        Process::run(compiler.arg("-o").arg(folder.path().join("libfabric.so.1"))).success();
        Self(folder)
    }

    fn apply(&self, rank: &mut Command) {
        let [(name, stand_in), _] = tools::stand_in_env().unwrap();
        rank.env(name, format!("{}:{stand_in}", self.0.path().display()));
    }
}
